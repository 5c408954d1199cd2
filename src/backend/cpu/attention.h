// Scaled dot-product attention on tensors, for jagged and dense batches. Operands have any strides,
// and the heads of q are a multiple of those of k and v. None of these records a gradient.
#pragma once

#include "ops/attention_checks.h"

namespace pliant::cpu {

using ops::AttentionResults;
using ops::QkvGradients;

/// On [tokens, heads, width], with contiguous results. With dropout, `kept` says which weights
/// survive: the [heads, queries, keys] of each row, one row after another.
AttentionResults segment_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                   std::optional<double> scale, bool causal, double dropout,
                                   const std::optional<at::Tensor>& kept);

QkvGradients segment_attention_backward(const at::Tensor& grad, const at::Tensor& q,
                                        const at::Tensor& k, const at::Tensor& v,
                                        const at::Tensor& out, const at::Tensor& logsumexp,
                                        const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                        std::optional<double> scale, bool causal, double dropout,
                                        const std::optional<at::Tensor>& kept);

/// On [batch, heads, tokens, width]. The result and the gradients lie in memory as [batch, tokens,
/// heads, width], and logsumexp is a contiguous [batch, heads, tokens].
AttentionResults attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const std::optional<at::Tensor>& mask, std::optional<double> scale,
                           bool causal);

QkvGradients attention_backward(const at::Tensor& grad, const at::Tensor& q, const at::Tensor& k,
                                const at::Tensor& v, const std::optional<at::Tensor>& mask,
                                const at::Tensor& out, const at::Tensor& logsumexp,
                                std::optional<double> scale, bool causal);

}  // namespace pliant::cpu
