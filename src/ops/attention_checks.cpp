#include "ops/attention_checks.h"

#include "ops/checks.h"

namespace pliant::ops {
namespace {

const char* name_of(bool jagged) { return jagged ? "segment_attention" : "attention"; }

at::IntArrayRef leading(const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 1); }

}  // namespace

AttentionTerms check_attention(bool jagged, const at::Tensor& q, const at::Tensor& k,
                               const at::Tensor& v, std::optional<double> scale) {
  const char* const op = name_of(jagged);
  const at::ScalarType type = working_type(op, {q, k, v});
  const int64_t rank = jagged ? 3 : 4;
  TORCH_CHECK(q.dim() == rank && k.dim() == rank && v.dim() == rank && leading(k) == leading(v) &&
                  q.size(-1) == k.size(-1) && (jagged || q.size(0) == k.size(0)),
              op, ": expected q, k and v as ",
              jagged ? "[tokens, heads, width]" : "[batch, heads, tokens, width]",
              " with sizes that agree, but got ", q.sizes(), ", ", k.sizes(), " and ", v.sizes());
  const int64_t group = k.size(1) > 0 ? q.size(1) / k.size(1) : 0;
  TORCH_CHECK(group * k.size(1) == q.size(1), op, ": the ", q.size(1),
              " heads of q are not a multiple of the ", k.size(1), " of k and v");
  return {type, group, scale.value_or(1 / std::sqrt(std::max<double>(q.size(-1), 1)))};
}

AttentionRows check_attention_rows(const at::Tensor& q, const at::Tensor& k,
                                   const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                   double dropout, const std::optional<at::Tensor>& kept) {
  const char* const op = name_of(true);
  AttentionRows rows{read_offsets(op, q_offsets, q.size(0))};
  const bool is_shared = k_offsets.is_same(q_offsets) && k.size(0) == q.size(0);
  rows.keys = is_shared ? rows.queries : read_offsets(op, k_offsets, k.size(0));
  TORCH_CHECK(rows.queries.size() == rows.keys.size(), op, ": q has ", rows.count(),
              " rows, but k has ", rows.keys.size() - 1);
  TORCH_CHECK(dropout >= 0 && dropout <= 1, op,
              ": dropout probability has to be between 0 and 1, but got ", dropout);
  if (dropout == 0) return rows;
  int64_t weights = 0;
  for (size_t i = 0; i < rows.count(); ++i)
    weights += q.size(1) * rows.queries_in(i) * rows.keys_in(i);
  TORCH_CHECK(
      kept && kept->defined() && kept->scalar_type() == at::kBool && kept->numel() == weights, op,
      ": dropout needs a bool for each of the ", weights, " weights");
  check_one_device(op, {q, *kept});
  rows.kept = kept->contiguous();
  rows.kept_factor = dropout < 1 ? 1 / (1 - dropout) : 0;
  return rows;
}

void check_attention_results(const at::Tensor& q, const at::Tensor& v, const at::Tensor& grad,
                             const at::Tensor& out, const at::Tensor& logsumexp) {
  const char* const op = name_of(q.dim() == 3);
  Dims sizes(q.sizes());
  sizes.back() = v.size(-1);
  TORCH_CHECK(
      grad.sizes().equals(sizes) && out.sizes().equals(sizes) && logsumexp.sizes() == leading(q),
      op, ": expected grad and out of size ", at::IntArrayRef(sizes), " and logsumexp of size ",
      leading(q), ", but got ", grad.sizes(), ", ", out.sizes(), " and ", logsumexp.sizes());
  check_one_device(op, {q, grad, out, logsumexp});
}

JaggedAttention check_jagged_attention(const at::Tensor& q, const at::Tensor& k,
                                       const at::Tensor& v, const at::Tensor& q_offsets,
                                       const at::Tensor& k_offsets, std::optional<double> scale,
                                       bool causal, double dropout,
                                       const std::optional<at::Tensor>& kept) {
  const AttentionTerms terms = check_attention(true, q, k, v, scale);
  return {q, k, v, causal, terms, check_attention_rows(q, k, q_offsets, k_offsets, dropout, kept)};
}

}  // namespace pliant::ops
