// Matrix products of tensors, on torch's threads. Operands have any strides, and results are
// contiguous. None of these records a gradient.
#pragma once

#include "runtime/torch.h"

namespace pliant::runtime {

/// [..., k] x [k, n], or [..., m, k] x [..., k, n] with equal batch sizes, in any dtype.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b);

/// [tokens, k] x [rows, k, n] gives [tokens, n]: each token times the matrix of its row.
at::Tensor segment_matmul(const at::Tensor& x, const at::Tensor& offsets, const at::Tensor& w);

/// [tokens, m] and [tokens, n] give [rows, m, n]: the outer products, summed over each row.
at::Tensor segment_outer(const at::Tensor& a, const at::Tensor& b, const at::Tensor& offsets);

}  // namespace pliant::runtime
