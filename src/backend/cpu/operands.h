// What the matmul and attention operators share in receiving their arguments.
#pragma once

#include "aten/tensors.h"

namespace pliant::runtime {

void define_on_cpu(torch::Library& library, const char* schema, auto* kernel) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CPU, kernel));
}

/// The entries of int64 offsets, verified to run from 0 to `total` without decreasing.
std::vector<int64_t> read_offsets(const char* op, const at::Tensor& offsets, int64_t total);

/// The type that these operands are computed in: float32, or float64 if that is theirs. Raises
/// unless they have one floating-point type.
at::ScalarType working_type(const char* op, at::TensorList operands);

inline at::Tensor as_type(const at::Tensor& tensor, at::ScalarType type) {
  return tensor.scalar_type() == type ? tensor : tensor.to(type);
}

inline at::Tensor allocate_contiguous(at::IntArrayRef sizes, at::ScalarType type) {
  return allocate(sizes, ir::contiguous_order(sizes.size()), type);
}

/// The elements of an operand or a result. Asking for them as mutable would copy a lazy clone.
template <class T>
T* elements(const at::Tensor& tensor) {
  return const_cast<T*>(static_cast<const T*>(tensor.const_data_ptr()));
}

/// Calls `action` with a zero of the working type.
template <class Action>
void with_working_type(at::ScalarType type, const Action& action) {
  type == at::kDouble ? action(double{}) : action(float{});
}

}  // namespace pliant::runtime
