// Calls the operator that an ir::Operator names.
#pragma once

#include "aten/torch.h"
#include "ir/callee.h"

namespace pliant::aten {

c10::OperatorHandle find_operator(const ir::Operator& op);

ir::CallSite current_call_site();
/// Calls a custom operator in that state, still below autograd.
void call_from(const ir::CallSite& site, const c10::OperatorHandle& op, Stack& stack);

class OperatorCall {
 public:
  /// The description must outlive this.
  explicit OperatorCall(const ir::Operator& op);

  [[nodiscard]] const c10::OperatorHandle& handle() const { return handle_; }
  /// The operator's arguments, with the holes filled.
  [[nodiscard]] Stack arguments(const Tensors& operands, at::IntArrayRef numbers) const;

  /// Is given the arguments, and the one among them that is about to be written.
  using BeforeWrite = std::function<void(const Stack&, const at::Tensor&)>;
  /// Writes an operand where it is if `in_place` says so. Otherwise it never changes one that
  /// something else holds.
  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers,
                            const std::vector<bool>& in_place = {},
                            const BeforeWrite& before_write = nullptr) const;

 private:
  const ir::Operator& op_;
  c10::OperatorHandle handle_;
  std::vector<std::optional<c10::IValue>> literals_;  // by argument, unless it has a hole
};

}  // namespace pliant::aten
