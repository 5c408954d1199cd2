// The Matmul node on real tensors, by torch's kernels.
#pragma once

#include "aten/torch.h"

namespace pliant::aten {

/// Of [..., k] x [k, n], or of [..., m, k] x [..., k, n] with equal batch sizes. Throws for others.
Dims product_sizes(const at::Tensor& a, const at::Tensor& b);

/// The result is contiguous. To be called below autograd.
void multiply_into(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result);

}  // namespace pliant::aten
