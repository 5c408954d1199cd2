#pragma once

#include "support/simulator/machine.h"
#include "support/simulator/ptx/shadow.h"

namespace pliant::simulator::ptx {

/// All the memory that one launch can reach, and the checks on each access.
class Memory {
 public:
  Memory(const Kernel& kernel, int device, void* const* parameters, size_t dynamic_bytes,
         uint32_t threads);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  void start_block();
  void pass_barrier() { ++clock_.now; }

  /// Where the bytes are on the host. Throws a `Fault` if the thread may not do this to them.
  std::byte* reach(const Instruction& i, uint64_t address, size_t bytes, uint32_t thread);
  /// Whether an address that is fixed in the text holds the same for every thread, for good.
  [[nodiscard]] bool is_uniform(const Instruction& i, uint64_t address) const;
  static bool is_allocated(Space space, uint64_t address) {
    return space <= Space::Global && address < Variable::kWindow;
  }

 private:
  void select_allocation(uint64_t address);
  std::byte* reach_variable(const Instruction& i, uint64_t address, size_t bytes, uint32_t thread);

  const Kernel& kernel_;
  int device_;
  size_t dynamic_bytes_;
  std::vector<std::byte> parameters_;
  std::vector<std::byte> shared_;
  std::vector<std::byte> local_;
  Allocation allocation_{};  // the last that was used
  std::vector<Allocation> allocations_;
  Clock clock_;
  Shadow global_shadow_{clock_, false};
  Shadow shared_shadow_{clock_, true};
};

}  // namespace pliant::simulator::ptx
