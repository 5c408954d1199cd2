// What attention asks of its arguments, on any device. Jagged operands are [tokens, heads, width],
// and dense ones [batch, heads, tokens, width].
#pragma once

#include "aten/torch.h"

namespace pliant::ops {

using AttentionResults = std::tuple<at::Tensor, at::Tensor>;  // out and logsumexp
using QkvGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

struct AttentionTerms {
  at::ScalarType type;  // the working type
  int64_t group;        // query heads for each head of keys
  double scale;
};

AttentionTerms check_attention(bool jagged, const at::Tensor& q, const at::Tensor& k,
                               const at::Tensor& v, std::optional<double> scale);

struct AttentionRows {
  std::vector<int64_t> queries, keys;  // offsets
  at::Tensor kept;                     // with dropout, and then contiguous
  double kept_factor = 1;

  [[nodiscard]] size_t count() const { return queries.size() - 1; }
  [[nodiscard]] int64_t queries_in(size_t row) const { return queries[row + 1] - queries[row]; }
  [[nodiscard]] int64_t keys_in(size_t row) const { return keys[row + 1] - keys[row]; }
};

/// It waits for offsets that are not on the host.
AttentionRows check_attention_rows(const at::Tensor& q, const at::Tensor& k,
                                   const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                   double dropout, const std::optional<at::Tensor>& kept);

/// What a backward is given besides the forward's arguments.
void check_attention_results(const at::Tensor& q, const at::Tensor& v, const at::Tensor& grad,
                             const at::Tensor& out, const at::Tensor& logsumexp);

/// The checked arguments of one call.
struct JaggedAttention {
  at::Tensor q, k, v;
  bool causal;
  AttentionTerms terms;
  AttentionRows rows;
};

JaggedAttention check_jagged_attention(const at::Tensor& q, const at::Tensor& k,
                                       const at::Tensor& v, const at::Tensor& q_offsets,
                                       const at::Tensor& k_offsets, std::optional<double> scale,
                                       bool causal, double dropout,
                                       const std::optional<at::Tensor>& kept);

}  // namespace pliant::ops
