// What the matmul and attention operators share in receiving their arguments.
#pragma once

#include "aten/keys.h"
#include "backend/cpu/pool.h"
#include "kernel/tile.h"
#include "ops/checks.h"

namespace pliant::cpu {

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

/// Nothing unless a tile can read it as single numbers.
inline std::optional<kernel::Element> element_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat: return kernel::Element::F32;
    case at::kDouble: return kernel::Element::F64;
    case at::kHalf: return kernel::Element::F16;
    case at::kBFloat16: return kernel::Element::BF16;
    case at::kChar: return kernel::Element::I8;
    default: return std::nullopt;
  }
}

/// Calls `action` with a zero of the working type.
template <class Action>
void with_working_type(at::ScalarType type, const Action& action) {
  type == at::kDouble ? action(double{}) : action(float{});
}

}  // namespace pliant::cpu
