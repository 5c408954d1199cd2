#include "ops/attention_formula.h"

namespace pliant::ops {
namespace {

using at::Tensor;

/// One row. Its tensors are [heads, tokens, ...] in the working type, with the heads of q.
struct Row {
  Row(const JaggedAttention& call, size_t index, int64_t first_weight)
      : call(call),
        index(index),
        q(queries_of(call.q).to(call.terms.type)),
        k(keys_of(call.k).to(call.terms.type).repeat_interleave(call.terms.group, 0)),
        v(keys_of(call.v).to(call.terms.type).repeat_interleave(call.terms.group, 0)),
        scores(at::bmm(q, k.mT()) * call.terms.scale) {
    if (call.causal)
      scores = scores.masked_fill(at::ones_like(scores, at::kBool).triu(1), -INFINITY);
    if (call.rows.kept.defined())
      kept = call.rows.kept.view(-1).narrow(0, first_weight, scores.numel()).view(scores.sizes());
  }

  /// The row's part of a tensor that has all tokens first, as a view.
  [[nodiscard]] Tensor queries_of(const Tensor& x) const {
    return x.narrow(0, call.rows.queries[index], call.rows.queries_in(index)).transpose(0, 1);
  }
  [[nodiscard]] Tensor keys_of(const Tensor& x) const {
    return x.narrow(0, call.rows.keys[index], call.rows.keys_in(index)).transpose(0, 1);
  }

  [[nodiscard]] Tensor dropped(const Tensor& weights) const {
    return kept.defined() ? weights * kept * call.rows.kept_factor : weights;
  }

  const JaggedAttention& call;
  size_t index;
  Tensor q, k, v, scores, kept;
};

/// Skips the rows that have no queries or no keys.
void for_each_row(const JaggedAttention& call, const std::function<void(const Row&)>& visit) {
  int64_t first_weight = 0;
  for (size_t i = 0; i < call.rows.count(); ++i) {
    const int64_t weights = call.q.size(1) * call.rows.queries_in(i) * call.rows.keys_in(i);
    if (weights > 0) visit(Row(call, i, first_weight));
    first_weight += weights;
  }
}

}  // namespace

Tensor attend_with_history(const JaggedAttention& call) {
  const auto& [q, k, v, causal, terms, rows] = call;
  // With no rows at all, the result must still depend on each operand.
  Tensors parts = {(q.sum() + k.sum() + v.sum()).expand({0, q.size(1), v.size(2)})};
  int64_t first_weight = 0;
  for (size_t i = 0; i < rows.count(); ++i) {
    const Row row(call, i, first_weight);
    parts.push_back(at::bmm(row.dropped(row.scores.softmax(-1)), row.v).transpose(0, 1));
    first_weight += row.scores.numel();
  }
  return at::cat(parts).to(q.scalar_type());
}

AttentionResults attend_by_formula(const JaggedAttention& call) {
  const Tensor& q = call.q;
  const Tensor out = q.new_zeros({q.size(0), q.size(1), call.v.size(2)});
  const Tensor logsumexp = q.new_zeros({q.size(0), q.size(1)}, call.terms.type);
  for_each_row(call, [&](const Row& row) {
    row.queries_of(out).copy_(at::bmm(row.dropped(at::_safe_softmax(row.scores, -1)), row.v));
    row.queries_of(logsumexp).copy_(row.scores.logsumexp(-1));
  });
  return {out, logsumexp.masked_fill_(logsumexp.isneginf(), 0)};
}

QkvGradients gradients_by_formula(const JaggedAttention& call, const Tensor& grad) {
  const auto zeros_for = [](const Tensor& x) { return x.new_zeros(x.sizes()); };
  const auto by_group = [&](const Tensor& x) {
    return x.unflatten(0, {call.k.size(1), call.terms.group}).sum(1);
  };
  const Tensor dq = zeros_for(call.q);
  const Tensor dk = zeros_for(call.k);
  const Tensor dv = zeros_for(call.v);
  for_each_row(call, [&](const Row& row) {
    const Tensor incoming = row.queries_of(grad).to(call.terms.type);
    const Tensor weights = at::_safe_softmax(row.scores, -1);
    const Tensor slopes = row.dropped(at::bmm(incoming, row.v.mT()));
    const Tensor scores = weights * (slopes - (weights * slopes).sum(-1, true)) * call.terms.scale;
    row.queries_of(dq).copy_(at::bmm(scores, row.k));
    row.keys_of(dk).copy_(by_group(at::bmm(scores.mT(), row.q)));
    row.keys_of(dv).copy_(by_group(at::bmm(row.dropped(weights).mT(), incoming)));
  });
  return {dq, dk, dv};
}

}  // namespace pliant::ops
