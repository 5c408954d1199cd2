#pragma once

#include "aten/torch.h"

namespace pliant::runtime {

class Transaction;

/// The memory of one value. An input is borrowed, because copying a tensor that Python also holds
/// takes the GIL.
struct Slot {
  at::Tensor owned;
  const at::Tensor* borrowed = nullptr;
  char* data = nullptr;

  [[nodiscard]] const at::Tensor& tensor() const { return borrowed != nullptr ? *borrowed : owned; }

  void own(at::Tensor tensor) {
    data = address_of(tensor);
    owned = std::move(tensor);
    borrowed = nullptr;
  }

  void borrow(const at::Tensor& tensor) {
    data = address_of(tensor);
    borrowed = &tensor;
  }

 private:
  // An input that a kernel writes has been made unique, if it was copy-on-write.
  static char* address_of(const at::Tensor& tensor) {
    return static_cast<char*>(const_cast<void*>(tensor.unsafeGetTensorImpl()->data()));
  }
};

/// The state of one run of a plan. A plan itself never changes, so any thread may run it.
struct Frame {
  c10::SmallVector<int64_t, 128> registers;
  c10::SmallVector<Slot, 8> slots;
  /// That of a forward, if it has effects.
  Transaction* transaction = nullptr;
  /// Called once, before the first step that is worth letting other threads run for.
  std::function<void()> before_long_work;
  bool is_long = false;  // such a step has come
  /// Asked after the last custom operator: whether what the trace reads later is still as it was.
  std::function<bool()> is_state_intact;

  /// From now on each input lives only until the plan has last read it.
  void take_inputs() {
    for (Slot& slot : slots) {
      if (slot.borrowed != nullptr) slot.own(*slot.borrowed);
    }
  }

  void starting_long_work() {
    is_long = true;
    if (before_long_work) std::exchange(before_long_work, nullptr)();
  }
};

}  // namespace pliant::runtime
