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

/// Memory from the pool for the length of a task. Each of torch's threads gets the block that it
/// had before: a line that another core wrote last takes longer to claim than one from main memory.
class ScratchBytes {
 public:
  explicit ScratchBytes(size_t bytes);
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;
  ~ScratchBytes();

  struct Block {
    c10::DataPtr memory;
    size_t bytes = 0;
  };

 protected:
  Block block_;
};

template <class T>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(int64_t count) : ScratchBytes(count * sizeof(T)) {}
  [[nodiscard]] T* data() const { return static_cast<T*>(block_.memory.get()); }
};

/// Returns the kept pages to the system.
void empty_pool();

}  // namespace pliant::cpu
