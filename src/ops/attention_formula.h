// Jagged attention row by row, in ATen's ops. It takes any arguments on any device, and is slow.
#pragma once

#include "ops/attention_checks.h"

namespace pliant::ops {

/// `out` alone, in ops that can be differentiated again.
at::Tensor attend_with_history(const JaggedAttention& call);

/// These give what the operators do.
AttentionResults attend_by_formula(const JaggedAttention& call);
QkvGradients gradients_by_formula(const JaggedAttention& call, const at::Tensor& grad);

}  // namespace pliant::ops
