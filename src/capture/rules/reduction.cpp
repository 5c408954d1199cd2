// Reductions, and the softmaxes and norms that are made of them.

#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

using Axes = std::vector<int>;

Val widen(Val x) { return x.to(math_type(x.dtype())); }
Val sum(Val x, const Axes& dims) { return x.builder->reduce(PointOp::Add, x, dims); }

Expr count(Val x, const Axes& dims) {
  const Sizes sizes = x.sizes();
  Expr total = 1;
  for (const int d : dims) total = total * sizes[d];
  return total;
}

/// In float64, like the sum.
Val mean(Val x, const Axes& dims) {
  const Val total = sum(x, dims);
  return total / total.like(count(x, dims));
}

Sizes without(const Sizes& sizes, const Axes& dims) {
  Sizes left;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (std::ranges::find(dims, d) == dims.end()) left.push_back(sizes[d]);
  }
  return left;
}

/// A call that reduces its first argument over the dimensions named `dim`.
struct Reduction {
  explicit Reduction(OpCall& call) : call(call), x(call.value(0)) {
    const auto position = call.op.schema().argumentIndexWithName("dim");
    dims = call.dims(position ? *position : call.arguments().size(), x.rank());
  }

  /// A minimum or maximum of nothing is an error.
  void require_elements() const { call.facts.require(ne(count(x, dims), 0)); }

  void yield(Val kept) const {
    const c10::IValue keepdim = call.named("keepdim");
    call.yield(keepdim.isBool() && keepdim.toBool()
                   ? kept
                   : call.builder.reshape(kept, without(kept.sizes(), dims)));
  }

  OpCall& call;
  Val x;
  Axes dims;
};

using R = const Reduction&;

Val extreme(R r, PointOp op) {
  r.require_elements();
  return r.call.builder.reduce(op, r.x, r.dims);
}

/// The first place, in row-major order, that has the extreme value or a NaN.
Val position_of(R r, Val best) {
  Builder& builder = r.call.builder;
  const Sizes sizes = r.x.sizes();
  ir::Affine index = ir::Affine::zero(sizes.size());
  Expr stride = 1;
  for (size_t i = r.dims.size(); i-- > 0; stride = stride * sizes[r.dims[i]])
    index.strides[r.dims[i]] = stride;
  const Val position = builder.add(ir::Iota{index}, {}, DType::I64, sizes, builder.order(r.x));
  const Val x = r.x.to(best.dtype());
  return builder.reduce(PointOp::Min,
                        where((x == best) | is_nan(x), position, position.like(stride)), r.dims);
}

void add_extremes(Rules& rules, const std::string& name, PointOp op) {
  rules["a" + name] = rules[name + "."] = [op](OpCall& call) {
    const Reduction r(call);
    r.yield(extreme(r, op));
  };
  rules["arg" + name] = [op](OpCall& call) {
    const Reduction r(call);
    r.yield(position_of(r, extreme(r, op)));
  };
  rules[name + ".dim"] = [op](OpCall& call) {
    const Reduction r(call);
    const Val best = extreme(r, op);
    r.yield(best);
    r.yield(position_of(r, best));
  };
}

void quantify(R r, bool all) {
  if (r.call.op.schema().overload_name() == "dims" && r.call.has(1) &&
      r.call[1].toListRef().empty())
    throw Decline();
  const Val truth = r.x.to(DType::Bool);
  const Val found =
      r.call.builder.reduce(PointOp::Max, (all ? ~truth : truth).to(DType::I32), r.dims) > 0;
  r.yield(all ? ~found : found);
}

void spread(R r, bool root, bool with_mean) {
  const Val x = r.x.to(DType::F64);
  const Val centre = mean(x, r.dims);
  const Val deviation = x - centre;
  const Expr freedom = count(x, r.dims) - (r.call.has(2) ? r.call.number(2) : Expr(1));
  const Val variance = sum(deviation * deviation, r.dims) / maximum(x.like(freedom), 0);
  r.yield(root ? sqrt(variance) : variance);
  if (with_mean) r.yield(centre);
}

void log_sum_exp(R r) {
  if (r.call[1].toListRef().empty()) throw Decline();
  const Val x = r.x.to(math_type(r.call.dtype()));
  const Val largest = r.call.builder.reduce(PointOp::Max, x, r.dims);
  const Val shift = where(abs(largest) == INFINITY, x.like(0), largest);
  r.yield(log(sum(exp(x - shift), r.dims).to(x.dtype())) + shift);
}

void vector_norm(R r) {
  const Expr order = to_float(r.call.number(1));
  const Val x = widen(r.x.to(r.call.dtype()));
  if (order != Expr::real(1) && order != Expr::real(2)) throw Decline();
  // Eager takes the absolute value of a lone element, whose square might overflow or vanish.
  const Expr adds_magnitudes = eq(order, 1) || eq(count(x, r.dims), 1);
  const auto either = [&](Val yes, Val no) {
    if (adds_magnitudes.is_constant()) return adds_magnitudes.is_true() ? yes : no;
    return where(r.call.builder.fill(adds_magnitudes, DType::Bool), yes, no);
  };
  const Val total = sum(either(abs(x), x * x), r.dims);
  r.yield(either(total, sqrt(total)));
}

enum class Softmax : uint8_t { Plain, Logarithm, Safe };

void softmax(R r, Softmax kind) {
  const Val x = widen(r.x.to(r.call.dtype()));
  const Val peak = r.call.builder.reduce(PointOp::Max, x, r.dims);
  const Val shifted = x - peak;
  const Val weights = exp(shifted);
  const Val total = sum(weights, r.dims).to(x.dtype());
  if (kind == Softmax::Logarithm) return r.call.yield(shifted - log(total));
  const Val y = weights * (1 / total);
  r.call.yield(kind == Softmax::Safe ? where(peak == -INFINITY, y.like(0), y) : y);
}

void softmax_backward(R r, bool logarithm) {
  const Val gradient = widen(r.x);
  const Val y = r.call.value(1).to(gradient.dtype());
  if (logarithm) {
    r.call.yield(gradient - exp(y) * sum(gradient, r.dims).to(y.dtype()));
  } else {
    r.call.yield((gradient - sum(gradient * y, r.dims).to(y.dtype())) * y);
  }
}

/// The trailing dimensions that a layer norm works on, checked against argument `shape`.
Axes normalized_dims(OpCall& call, Val x, size_t shape, std::initializer_list<size_t> parameters) {
  const Sizes wanted = call.numbers(shape);
  Axes dims = ir::contiguous_order(x.rank());
  dims.erase(dims.begin(), dims.end() - static_cast<ptrdiff_t>(wanted.size()));
  for (size_t i = 0; i < dims.size(); ++i) {
    call.facts.require(eq(x.sizes()[dims[i]], wanted[i]));
    call.facts.require(ne(wanted[i], 0), ir::Check::Kind::Branch);
    for (const size_t p : parameters) {
      if (call.has(p)) call.facts.require(eq(call.value(p).sizes()[i], wanted[i]));
    }
  }
  return dims;
}

void layer_norm(OpCall& call) {
  const Val x = widen(call.value(0));
  const Axes dims = normalized_dims(call, x, 1, {2, 3});
  const Val centre = mean(x, dims).to(x.dtype());
  const Val deviation = x - centre;
  const Val scale =
      1 / sqrt(mean(deviation * deviation, dims).to(x.dtype()) + x.like(call.number(4)));
  Val y = deviation * scale;
  if (call.has(2)) y = y * call.value(2).to(x.dtype());
  if (call.has(3)) y = y + call.value(3).to(x.dtype());
  for (const Val result : {y, centre, scale}) call.yield(result);
}

void layer_norm_backward(OpCall& call) {
  const Val x = widen(call.value(1));
  const auto operand = [&](size_t i) { return call.value(i).to(x.dtype()); };
  const Axes dims = normalized_dims(call, x, 2, {5, 6});
  const Axes rows = ir::contiguous_order(x.rank() - dims.size());
  const Val normed = (x - operand(3)) * operand(4);
  const c10::List<bool> wanted = call[7].toBoolList();
  if (wanted[0]) {
    const Val g = call.has(5) ? operand(0) * operand(5) : operand(0);
    call.yield((g - mean(g, dims).to(x.dtype()) - normed * mean(g * normed, dims).to(x.dtype())) *
               operand(4));
  }
  if (wanted[1])
    call.yield(call.builder.reshape(sum(operand(0) * normed, rows), without(x.sizes(), rows)));
  if (wanted[2]) call.yield(call.builder.reshape(sum(operand(0), rows), without(x.sizes(), rows)));
}

}  // namespace

void add_reduction_rules(Rules& rules) {
  const auto add = [&](const char* name, const std::function<void(R)>& rule) {
    rules[name] = [rule](OpCall& call) { rule(Reduction(call)); };
  };
  add("sum", [](R r) { r.yield(sum(r.x.to(r.call.dtype()), r.dims)); });
  add("prod", [](R r) {
    if (is_half(r.call.dtype())) throw Decline();  // eager rounds each partial product
    r.yield(r.call.builder.reduce(PointOp::Mul, r.x.to(r.call.dtype()), r.dims));
  });
  add("mean", [](R r) { r.yield(mean(r.x.to(math_type(r.call.dtype())), r.dims)); });
  add("nansum", [](R r) {
    r.yield(sum(where(is_nan(widen(r.x)), r.x.like(0), r.x).to(r.call.dtype()), r.dims));
  });
  add("count_nonzero", [](R r) { r.yield(sum(r.x.to(DType::Bool), r.dims)); });
  add("any", [](R r) { quantify(r, false); });
  add("all", [](R r) { quantify(r, true); });
  add("var.correction", [](R r) { spread(r, false, false); });
  add("std.correction", [](R r) { spread(r, true, false); });
  add("var_mean.correction", [](R r) { spread(r, false, true); });
  add("std_mean.correction", [](R r) { spread(r, true, true); });
  add("logsumexp.", log_sum_exp);
  add("linalg_vector_norm", vector_norm);
  add("_softmax", [](R r) { softmax(r, Softmax::Plain); });
  add("_safe_softmax", [](R r) { softmax(r, Softmax::Safe); });
  add("_log_softmax", [](R r) { softmax(r, Softmax::Logarithm); });
  add("_softmax_backward_data", [](R r) { softmax_backward(r, false); });
  add("_log_softmax_backward_data", [](R r) { softmax_backward(r, true); });
  add_extremes(rules, "max", PointOp::Max);
  add_extremes(rules, "min", PointOp::Min);
  rules["native_layer_norm"] = layer_norm;
  rules["native_layer_norm_backward"] = layer_norm_backward;
}

}  // namespace pliant::capture
