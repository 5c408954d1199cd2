// Losses, and their backward ops.

#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

using at::Reduction::Mean;
using at::Reduction::None;

/// Arguments of one dtype and size, in the type that eager computes in.
class Pair {
 public:
  Pair(OpCall& call, size_t first) : x(widened(call, first)), target(widened(call, first + 1)) {
    if (x.rank() != target.rank()) throw Decline();
    for (size_t d = 0; d < x.rank(); ++d)
      call.facts.require(eq(x.sizes()[d], target.sizes()[d]), ir::Check::Kind::Branch);
  }

  static Val widened(OpCall& call, size_t i) {
    const Val value = call.value(i);
    require_usual_order(value);
    if (value.dtype() != call.dtype() || !is_float(value.dtype())) throw Decline();
    return value.to(math_type(value.dtype()));
  }

  Val x, target;
};

Val total_of(Val x) {
  return x.builder->reshape(x.builder->reduce(PointOp::Add, x, ir::contiguous_order(x.rank())), {});
}

void yield_reduced(OpCall& call, Val losses) {
  const int64_t reduction = call.named("reduction").toInt();
  if (reduction == None) {
    call.yield(losses);
    return;
  }
  const Val total = total_of(losses);
  call.yield(reduction == Mean ? total / total.like(product(losses.sizes())) : total);
}

using Elementwise = std::function<Val(Val difference, Val parameter)>;

/// A loss of the difference alone, whose slope is `slope`. It may have a parameter after
/// `reduction`.
void add_distance(Rules& rules, const std::string& name, const Elementwise& loss,
                  const Elementwise& slope) {
  const auto parameter = [](const OpCall& call, size_t i, Val like) {
    return like.like(call.has(i) ? call.number(i) : Expr(0));
  };
  rules[name] = [=](OpCall& call) {
    const Pair in(call, 0);
    yield_reduced(call, loss(in.x - in.target, parameter(call, 3, in.x)));
  };
  rules[name + "_backward"] = [=](OpCall& call) {
    const Pair in(call, 1);
    const Val gradient = slope(in.x - in.target, parameter(call, 4, in.x)) * Pair::widened(call, 0);
    call.yield(call[3].toInt() == Mean ? gradient / gradient.like(product(in.x.sizes()))
                                       : gradient);
  };
}

void binary_cross_entropy_with_logits(OpCall& call) {
  // Eager rounds both terms before they cancel, which a more exact sum would not match.
  if (is_half(call.dtype())) throw Decline();
  const Pair in(call, 0);
  const auto weight = [&](size_t i) {
    call.facts.require_broadcasts_to(call.value(i).sizes(), in.x.sizes());
    return call.builder.expand(Pair::widened(call, i), in.x.sizes());
  };
  Val log_sigmoid = minimum(in.x, 0) - apply(PointOp::Log1p, {exp(-abs(in.x))});
  if (call.has(3)) log_sigmoid = log_sigmoid * ((weight(3) - 1) * in.target + 1);
  const Val losses = (1 - in.target) * in.x - log_sigmoid;
  yield_reduced(call, call.has(2) ? losses * weight(2) : losses);
}

/// The arguments of `nll_loss`, from `self` on.
struct Classes {
  Classes(OpCall& call, size_t first) : scores(call.value(first)), labels(call.value(first + 1)) {
    if (scores.rank() != 2 || labels.rank() != 1 || labels.dtype() != DType::I64 ||
        is_half(scores.dtype()))
      throw Decline();
    const Expr count = scores.sizes()[1];
    call.facts.require(eq(scores.sizes()[0], labels.sizes()[0]));
    call.facts.require(gt(count, 0), ir::Check::Kind::Branch);
    counts = labels != labels.like(call.number(first + 4));
    call.builder.fail_if_any(counts & ((labels < 0) | (labels >= labels.like(count))));
    labels = maximum(minimum(labels, labels.like(count - 1)), 0);
    weights = scores.like(1);
    if (!call.has(first + 2)) return;
    const Val table = call.value(first + 2);
    if (table.rank() != 1) throw Decline();
    call.facts.require(eq(table.sizes()[0], count));
    weights = call.builder.add(ir::Gather{ir::IndexMap::following(1, {-1}), {0}}, {table, labels},
                               table.dtype(), labels.sizes());
  }

  Val scores, labels;
  Val counts;  // whether each label is not the one to ignore
  Val weights;
};

void nll_loss(OpCall& call) {
  const Classes in(call, 0);
  const Val zero = in.scores.like(0);
  const Val picked = call.builder.add(ir::Gather{ir::IndexMap::following(1, {0, -1}), {1}},
                                      {in.scores, in.labels}, in.scores.dtype(), in.labels.sizes());
  const Val losses = where(in.counts, -picked * in.weights, zero);
  const int64_t reduction = call[3].toInt();
  const Val weight = reduction == None ? zero : total_of(where(in.counts, in.weights, zero));
  call.yield(reduction == None
                 ? losses
                 : (reduction == Mean ? total_of(losses) / weight : total_of(losses)));
  call.yield(weight);
}

void nll_loss_backward(OpCall& call) {
  const Classes in(call, 1);
  const Sizes sizes = in.scores.sizes();
  const auto by_row = [&](Val x) {
    return call.builder.view(call.builder.expand(x, {sizes[0]}), ir::IndexMap::following(2, {0}),
                             sizes);
  };
  const Val gradient = call[4].toInt() == Mean ? call.value(0) / call.value(6) : call.value(0);
  call.yield(where(by_row(in.counts) & (call.builder.iota(sizes, 1) == by_row(in.labels)),
                   by_row(-gradient * in.weights), in.scores.like(0)));
}

}  // namespace

void add_loss_rules(Rules& rules) {
  add_distance(
      rules, "mse_loss", [](Val d, Val) { return d * d; }, [](Val d, Val) { return 2 * d; });
  add_distance(
      rules, "huber_loss",
      [](Val d, Val delta) {
        return where(abs(d) < delta, 0.5 * d * d, delta * (abs(d) - 0.5 * delta));
      },
      [](Val d, Val delta) { return maximum(minimum(d, delta), -delta); });
  rules["binary_cross_entropy_with_logits"] = binary_cross_entropy_with_logits;
  rules["nll_loss_forward"] = nll_loss;
  rules["nll_loss_backward"] = nll_loss_backward;
}

}  // namespace pliant::capture
