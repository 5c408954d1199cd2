#pragma once

#include "aten/torch.h"
#include "backend/cpu/patch.h"
#include "ir/graph.h"

namespace pliant::cpu {

/// The Convolution node on tensors of any strides, into a contiguous result. `weight` is undefined
/// if it pools. Every patch goes to `finish`, if that is given, and may do so twice.
void convolve_into(const ir::Convolution& op, const at::Tensor& x, const at::Tensor& weight,
                   const at::Tensor& result, const Finish& finish);

}  // namespace pliant::cpu
