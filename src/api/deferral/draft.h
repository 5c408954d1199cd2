// The script that a call is issuing.
#pragma once

#include "api/deferral/number.h"
#include "api/deferral/probe.h"
#include "api/deferral/stand_in.h"

namespace pliant::api {

/// Follows the tree of known scripts, and adds to it where the call does something new.
class Draft {
 public:
  /// A new step was needed, and `recompile_limit` allows no more.
  struct PastLimit : std::exception {};

  /// It will run in this thread's present state. Only grad mode may differ from op to op.
  Draft(const Deferral& owner, Scripts& scripts, Account::Visit& visit, const aten::Mode& mode);

  [[nodiscard]] const aten::Mode& mode() const { return mode_; }
  /// Whether a tensor is an input whose `requires_grad` has been changed since it was first used.
  [[nodiscard]] bool is_stale(const at::Tensor& real) const;

  /// The op's step. Unless that `is_deferred`, or if it is null, the script is as it was.
  const Step::Op* write(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  /// Has a cell wait for a result of the op that was written last.
  void await(const std::shared_ptr<Cell>& cell, size_t result);

  /// Computes the cells that something still refers to.
  void run();

 private:
  struct Input {
    ValueId id;
    bool required_grad;
  };

  const Step* find_or_add(const std::function<std::optional<Step>()>& make);
  ValueId append(const Step* step, size_t values = 1);
  ValueId write_input(const at::Tensor& real, bool has_fixed_sizes);
  ValueId write(const Cell& cell);
  ValueId write(const c10::intrusive_ptr<Number>& number);
  std::optional<ValueId> write(const c10::IValue& item);
  [[nodiscard]] std::vector<ValueId> live_values();
  Flat run_script(const std::vector<ValueId>& results);

  const Deferral& owner_;
  Scripts& scripts_;
  Account::Visit& visit_;
  aten::Mode mode_;
  at::ThreadLocalState thread_state_;
  const void* last_;  // the step that the next one follows, or the root
  StepKey key_;
  Script script_;
  ValueId values_ = 0;
  ValueId first_result_ = -1;  // of the last op, if there is one
  Tensors inputs_;
  std::unordered_map<const c10::TensorImpl*, Input> known_inputs_;
  std::unordered_map<c10::intrusive_ptr<Number>, ValueId> known_numbers_;
  std::vector<std::weak_ptr<Cell>> waiting_;
  Probe probe_;
};

}  // namespace pliant::api
