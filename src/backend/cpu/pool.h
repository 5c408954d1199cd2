// Memory for the tensors that plans make.
#pragma once

#include "aten/tensors.h"

namespace pliant::cpu {

/// Keeps the pages of large blocks when they are freed, because the page faults of a fresh block
/// cost more than most kernels. It keeps at most twice what was ever in use at once, and at most
/// 512 MiB.
c10::Allocator& pool();

/// A dense tensor from the pool.
at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order, at::ScalarType type);

/// Memory from the pool for the length of a task.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(pool().allocate(count * sizeof(T))) {}
  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  c10::DataPtr memory_;
};

/// Returns the kept pages to the system.
void empty_pool();

}  // namespace pliant::cpu
