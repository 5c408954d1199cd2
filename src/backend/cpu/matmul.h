// Matrix products of tensors, on torch's threads. Operands have any strides, and results are
// contiguous. None of these records a gradient.
#pragma once

#include "aten/torch.h"
#include "backend/cpu/patch.h"

namespace pliant::cpu {

/// [..., k] x [k, n], or [..., m, k] x [..., k, n] with equal batch sizes, in any dtype. The result
/// has that of `a`, unless a wider one is given.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, std::optional<at::ScalarType> type);

at::Tensor allocate_product(const at::Tensor& a, const at::Tensor& b, at::ScalarType type);

/// Multiplies `a` by each of `right`. If `finish` is given, the results have the same sizes, and
/// the thread that has made a patch of them all passes it on while it is in cache. Returns false if
/// that could not be done, and so nothing was passed on.
bool multiply_into(const at::Tensor& a, at::TensorList right, at::TensorList results,
                   const Finish& finish);

/// [tokens, k] x [rows, k, n] gives [tokens, n]: each token times the matrix of its row.
at::Tensor segment_matmul(const at::Tensor& x, const at::Tensor& offsets, const at::Tensor& w);

/// [tokens, m] and [tokens, n] give [rows, m, n]: the outer products, summed over each row.
at::Tensor segment_outer(const at::Tensor& a, const at::Tensor& b, const at::Tensor& offsets);

}  // namespace pliant::cpu
