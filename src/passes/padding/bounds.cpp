#include "passes/padding/bounds.h"

#include <cmath>

namespace pliant::passes::padding {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)
using Code = IntervalStep::Code;

/// Says that a value is at least `factor * |x| ^ power`, or at most one over that if `power` is
/// negative, wherever `x` is not so small that its square underflows.
struct Scale {
  double power, factor;
  DType narrowest;
};

class Bounder {
 public:
  Bounder(const Survey& survey, const Proof& proof)
      : survey_(survey), graph_(survey.graph), proof_(proof), steps_(graph_.values.size(), -1) {}

  Bounds run() && {
    for (const auto [kind, id] : proof_.premises) {
      const int step = reach(id);
      const DType dtype = graph_[id].dtype;
      if (kind == Premise::Kind::Attention) {
        // With gradients within their limit, the backward's products then stay finite.
        constexpr double kValueLimit = 0x1p60;
        bounds_.require_within(scores_of(survey_.producer(id)), kScoreLimit);
        bounds_.require_within(step, std::min(kValueLimit, greatest(dtype)));
      } else {
        bounds_.require_within(
            kind == Premise::Kind::Divisor ? apply(PointOp::Div, real(1), step) : step,
            kind == Premise::Kind::Score ? std::min(kScoreLimit, greatest(dtype))
                                         : greatest(dtype));
      }
    }
    return std::move(bounds_);
  }

 private:
  int real(double value) { return bounds_.number(Expr::real(value)); }
  int apply(PointOp op, int a, int b, DType dtype = DType::F64) {
    return bounds_.add({Code::Apply, op, dtype, a, b});
  }
  int between(double low, double high) { return apply(PointOp::Select, real(low), real(high)); }
  int sum(int terms, Expr count, DType dtype) {
    return bounds_.add({.code = Code::Sum, .dtype = dtype, .a = terms, .b = size(count)});
  }
  /// One that depends on data may not be known in time.
  int size(Expr e) { return is_known_on_entry(e) ? bounds_.number(e) : between(0, 0x1p32); }

  /// Makes the steps for a value, after those that it needs.
  int reach(ValueId target) {
    for (std::vector<ValueId> pending = {target}; !pending.empty();) {
      const ValueId id = pending.back();
      const size_t waiting = pending.size();
      const Method method = method_of(id);
      if (steps_[id] < 0 && method == Method::Derive) {
        std::ranges::copy_if(sources_of(survey_.producer(id)), std::back_inserter(pending),
                             [&](ValueId x) { return steps_[x] < 0; });
      }
      if (pending.size() > waiting) continue;
      if (steps_[id] < 0) steps_[id] = make(id, method);
      pending.pop_back();
    }
    return steps_[target];
  }

  enum class Method : uint8_t { Any, Check, Measure, Derive };

  [[nodiscard]] Method method_of(ValueId id) const {
    const Value& value = graph_[id];
    const bool is_count = value.dtype == DType::I64 && survey_.producer(id).is<Fill>();
    if (!is_float(value.dtype)) return is_count ? Method::Derive : Method::Any;
    const std::optional<Partial>& partial = proof_.partial[id];
    if (survey_.is_gradient(id) &&
        (!partial || (partial->tokens.positions.size() == 1 && partial->is_zero[0])))
      return Method::Check;
    const Node& node = survey_.producer(id);
    if (partial || !proof_.is_early[id] || node.is<Fill, View, Reshape>()) return Method::Derive;
    // What is made from a weight is as large as that, and should not be made long before its use.
    const bool is_fixed = std::ranges::all_of(value.sizes, &Expr::is_constant);
    return is_fixed && node.is<Map>() && has_interval_rule(node.as<Map>()->op) ? Method::Derive
                                                                               : Method::Measure;
  }

  static std::span<const ValueId> sources_of(const Node& node) {
    const std::span all = node.operands;
    if (node.is<Gather>()) return all.first(1);
    return node.is<Library>() && !is_masked_attention(node) ? all.first(0) : all;
  }

  int make(ValueId id, Method method) {
    if (method == Method::Any) return bounds_.add({.code = Code::Any, .dtype = graph_[id].dtype});
    if (method == Method::Measure) return bounds_.measure(id);
    if (method == Method::Check) {
      bounds_.gradients.push_back(id);
      return between(-kGradientLimit, kGradientLimit);
    }
    const int step = derive(survey_.producer(id), id);
    if (step < 0) bounds_.unbounded = id;
    return step < 0 ? real(NAN) : step;
  }

  /// -1 if there is no rule.
  int derive(const Node& node, ValueId id) {
    const DType dtype = graph_[id].dtype;
    const auto in = [&](size_t i) { return steps_[node.operands[i]]; };
    if (const auto* fill = node.as<Fill>()) {
      if (!is_known_on_entry(fill->value)) return -1;
      const int number = bounds_.number(fill->value);
      return apply(PointOp::Cast, number, number, dtype);
    }
    if (node.is<View, Reshape, Gather>()) return in(0);
    if (node.is<Concat, Write>()) {
      int all = in(0);
      for (size_t i = 1; i < node.operands.size(); ++i) all = apply(PointOp::Select, all, in(i));
      return all;
    }
    if (node.is<Matmul>()) {
      const int terms = apply(PointOp::Mul, in(0), in(1), math_type(dtype));
      return sum(terms, graph_[node.operands[0]].sizes.back(), dtype);
    }
    if (node.is<Reduce>()) return reduction(node, *node.as<Reduce>());
    if (node.is<Map>()) return pointwise(node, node.as<Map>()->op);
    return is_masked_attention(node) && id == node.results[0] ? attention(node) : -1;
  }

  int reduction(const Node& node, const Reduce& op) {
    const ValueId terms = node.operands[0];
    const DType dtype = graph_[terms].dtype;
    if (proof_.peaks.contains(node.results[0]))
      return bounds_.add({.code = Code::Limit, .a = steps_[terms], .b = real(greatest(dtype))});
    if (op.op != PointOp::Add) return op.op == PointOp::Mul ? -1 : steps_[terms];
    Expr count = 1;
    for (const int d : op.dims) count = count * graph_[terms].sizes[d];
    const int total = sum(steps_[terms], count, dtype);
    // Among the weights of a softmax is that of its peak.
    const Node* weights = survey_.made_by(survey_.origin(terms), PointOp::Exp);
    const ValueId peak = weights != nullptr ? survey_.peak_behind(weights->operands[0]) : kNoValue;
    const bool has_one = peak != kNoValue && survey_.producer(peak).as<Reduce>()->dims == op.dims;
    return has_one ? apply(PointOp::Max, total, real(1)) : total;
  }

  int pointwise(const Node& node, PointOp op) {
    const ValueId id = node.results[0];
    const DType dtype = graph_[id].dtype;
    const ValueId left = node.operands[op == PointOp::Select ? 1 : 0];
    const ValueId right = node.operands[op == PointOp::Fma ? 1 : node.operands.size() - 1];
    const int a = steps_[left];
    const int b = steps_[right];
    if (op == PointOp::Fma)
      return apply(PointOp::Add, apply(PointOp::Mul, a, b), steps_[node.operands[2]], dtype);
    if (!has_interval_rule(op)) return -1;
    if (op == PointOp::Mul && left == right) return bounds_.add({Code::Square, op, dtype, a, a});
    const int plain = apply(op, a, b, dtype);
    if (op == PointOp::Sub && survey_.peak_behind(id) != kNoValue)
      return apply(PointOp::Min, plain, real(0));
    if (op == PointOp::Div) return normalized(plain, left, right, 1);
    return op == PointOp::Mul ? normalized(normalized(plain, left, right, -1), right, left, -1)
                              : plain;
  }

  /// Tightens the bound of `x / scale ^ power`, if that is a norm of some kind.
  int normalized(int plain, ValueId x, ValueId scale, double power) {
    constexpr int kDepth = 12;
    constexpr double kSlack = 2;
    const std::optional<Scale> found = scale_of(scale, survey_.origin(x), kDepth);
    if (!found || found->power != power) return plain;
    const int tiny = apply(power < 0 ? PointOp::Mul : PointOp::Div,
                           real(std::sqrt(least_normal(found->narrowest))), steps_[scale]);
    const int most = apply(PointOp::Add, real(1), apply(PointOp::Abs, tiny, tiny));
    return bounds_.add({.code = Code::Limit,
                        .a = plain,
                        .b = apply(PointOp::Mul, most, real(kSlack / found->factor))});
  }

  [[nodiscard]] std::optional<Scale> scale_of(ValueId id, ValueId x, int depth) const {
    const ValueId origin = survey_.origin(id);
    std::optional<Scale> found =
        depth > 0 ? scale_from(survey_.producer(origin), x, depth - 1) : std::nullopt;
    for (; found && id != origin; id = survey_.producer(id).operands[0]) {
      if (least_normal(graph_[id].dtype) > least_normal(found->narrowest))
        found->narrowest = graph_[id].dtype;
    }
    return found;
  }

  [[nodiscard]] std::optional<Scale> scale_from(const Node& node, ValueId x, int depth) const {
    const auto is_x = [&](ValueId id) { return survey_.origin(id) == x; };
    const auto of = [&](size_t i) { return scale_of(node.operands[i], x, depth); };
    const auto growing = [&](size_t i) {
      const std::optional<Scale> found = of(i);
      return found && found->power > 0 ? found : std::nullopt;
    };
    if (const auto* reduce = node.as<Reduce>())
      return reduce->op == PointOp::Add || reduce->op == PointOp::Max ? growing(0) : std::nullopt;
    if (!node.is<Map>()) return std::nullopt;
    const PointOp op = node.as<Map>()->op;
    const DType dtype = graph_[node.results[0]].dtype;
    if ((op == PointOp::Mul || op == PointOp::Abs) && std::ranges::all_of(node.operands, is_x))
      return Scale{static_cast<double>(node.operands.size()), 1, dtype};
    const double constant = survey_.literal(node.operands.back()).value_or(-1);
    if (op == PointOp::Div && survey_.literal(node.operands[0]) == 1.0) {
      std::optional<Scale> found = growing(1);
      if (found) found->power = -found->power;
      return found;
    }
    std::optional<Scale> found = op == PointOp::Sqrt || constant >= 0 ? growing(0) : std::nullopt;
    if (!found || op == PointOp::Add || op == PointOp::Max) return found;
    if (op == PointOp::Sqrt)
      return Scale{found->power / 2, std::sqrt(found->factor), found->narrowest};
    if (constant == 0 || (op != PointOp::Mul && op != PointOp::Div)) return std::nullopt;
    found->factor *= op == PointOp::Mul ? constant : 1 / constant;
    return found;
  }

  int scores_of(const Node& node) {
    constexpr size_t kScale = 4;
    const auto* scale =
        std::get_if<double>(&callee_of(node)->as<Operator>()->arguments[kScale].value);
    const int terms =
        apply(PointOp::Mul, steps_[node.operands[kQuery]], steps_[node.operands[kKey]]);
    return apply(PointOp::Mul, sum(terms, graph_[node.operands[kQuery]].sizes.back(), DType::F32),
                 real(scale != nullptr ? std::max(std::abs(*scale), 1.0) : 1), DType::F32);
  }

  /// A mean of values, or zero. It is NaN if a score is too large, or infinite before the mask.
  int attention(const Node& node) {
    const int lift = apply(PointOp::Max, steps_[node.operands[kMask]], real(0));
    const int top = apply(PointOp::Add, scores_of(node), lift, DType::F32);
    return apply(PointOp::Add, apply(PointOp::Mul, steps_[node.operands[kValue]], between(0, 2)),
                 apply(PointOp::Mul, top, real(0)), graph_[node.results[0]].dtype);
  }

  const Survey& survey_;
  const Graph& graph_;
  const Proof& proof_;
  std::vector<int> steps_;  // by value
  Bounds bounds_;
};

}  // namespace

int Bounds::add(IntervalStep step) {
  program.push_back(step);
  return static_cast<int>(program.size() - 1);
}

int Bounds::number(Expr value) {
  value = to_float(value.type() == shape::Type::Bool ? select(value, 1, 0) : value);
  const auto position = std::ranges::find(numbers, value) - numbers.begin();
  if (position == std::ssize(numbers)) numbers.push_back(value);
  return add({.code = Code::Number, .a = static_cast<int>(position)});
}

int Bounds::measure(ValueId id) {
  measured.push_back(id);
  return add({.code = Code::Measured, .a = static_cast<int>(measured.size() - 1)});
}

void Bounds::require_within(int step, double limit) {
  add({.code = Code::Require, .a = step, .b = number(Expr::real(limit))});
}

Bounds bound(const Survey& survey, const Proof& proof) { return Bounder(survey, proof).run(); }

}  // namespace pliant::passes::padding
