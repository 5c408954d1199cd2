// Torch's attention kernels for rows of different lengths. Each row must have queries and keys.
// Results have any strides, and logsumexp is [tokens, heads], so either backward can follow either
// forward. Neither kernel draws random numbers, and both follow torch's deterministic mode.
#pragma once

#include "ops/attention_checks.h"

namespace pliant::cuda {

/// What a backward is given besides the forward's arguments.
struct Upstream {
  at::Tensor grad, out, logsumexp;
};

struct VarlenKernel {
  bool (*takes)(const ops::JaggedAttention&);
  ops::AttentionResults (*forward)(const ops::JaggedAttention&);
  ops::QkvGradients (*backward)(const ops::JaggedAttention&, const Upstream&);
};

extern const VarlenKernel kFlash;
extern const VarlenKernel kEfficient;

}  // namespace pliant::cuda
