#pragma once

#include "aten/tensors.h"
#include "plan/plan.h"

namespace pliant::backend {

/// The memory of one value. An input is borrowed, because copying a tensor that Python also holds
/// takes the GIL.
struct Slot {
  at::Tensor owned;
  const at::Tensor* borrowed = nullptr;

  [[nodiscard]] const at::Tensor& tensor() const { return borrowed != nullptr ? *borrowed : owned; }

  void own(at::Tensor tensor) {
    owned = std::move(tensor);
    borrowed = nullptr;
  }
};

/// The state of one run of a plan. A plan itself never changes, so any thread may run it.
struct Frame {
  c10::SmallVector<int64_t, 128> registers;
  c10::SmallVector<Slot, 8> slots;
  /// Called once, before the first step that is worth letting other threads run for.
  std::function<void()> before_long_work;
  bool is_long = false;  // such a step has come
  /// Asked after the last custom operator: whether what the trace reads later is still as it was.
  std::function<bool()> is_state_intact;

  [[nodiscard]] Dims values_of(const plan::Registers& list) const {
    return aten::values_of(list, registers.data());
  }

  [[nodiscard]] at::Tensor tensor_of(const plan::Operand& operand) const {
    const at::Tensor& base = slots[operand.slot].tensor();
    if (!operand.is_view) return base;
    return aten::alias_of(base, values_of(operand.sizes), values_of(operand.strides),
                          base.storage_offset() + registers[operand.offset]);
  }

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

}  // namespace pliant::backend
