// Runs a plan on its back ends. It owns what a plan may not: code, tensors and timers.
#pragma once

#include "aten/operator_call.h"
#include "backend/backend.h"
#include "runtime/executor/binding.h"
#include "transaction/transaction.h"

namespace pliant::runtime {

using backend::Frame;
using Inputs = std::span<const at::Tensor* const>;

/// Why a plan did not serve a call. Its transaction undoes what it has done.
struct Miss {
  enum class Cause : uint8_t {
    Input,     // `input` is not of the kind that was captured
    Check,     // `check` does not hold
    Device,    // another GPU is the current one
    Result,    // a library call's result is not of the kind that was captured
    Overflow,  // a size does not fit 64 bits
    Raised,    // a library call threw
    State,     // a custom operator has changed what the trace reads after it
  };
  Cause cause;
  int input = -1;
  Fit fit = Fit::WrongType;
  const plan::Check* check = nullptr;
  std::exception_ptr error;
  size_t step = 0;

  [[nodiscard]] bool fails(ir::Check::Kind kind) const {
    return check != nullptr && check->kind == kind;
  }
  /// Whether capturing again would be of no use, as when eager is expected to raise.
  [[nodiscard]] bool is_error() const {
    return cause == Cause::Raised || cause == Cause::Overflow || cause == Cause::State ||
           fails(ir::Check::Kind::Error);
  }
};

class Executor {
 public:
  /// Has the back ends compile the kernels, and looks up the operators.
  Executor(plan::Plan plan, const backend::Backends& backends, kernel::SharedCosts costs);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Binds the inputs, which must outlive the frame, and tests the checks on their sizes.
  [[nodiscard]] std::optional<Miss> enter(Frame& frame, Inputs inputs, at::IntArrayRef given) const;
  /// A plan that writes to its inputs needs a transaction.
  [[nodiscard]] std::optional<Miss> run(Frame& frame, transaction::Transaction* transaction) const;

  [[nodiscard]] at::Tensor output(const Frame& frame, size_t index) const {
    return frame.tensor_of(plan_.outputs[index]);
  }
  [[nodiscard]] int64_t report(const Frame& frame, size_t index) const {
    return frame.registers[plan_.reports[index]];
  }

  [[nodiscard]] const plan::Plan& plan() const { return plan_; }
  /// What a step took in the last run that was timed. The first few are, and then one in 64.
  [[nodiscard]] double seconds(size_t step) const { return loaded_[step].seconds; }

 private:
  struct Loaded {
    std::unique_ptr<backend::Launcher> launcher;
    std::optional<aten::OperatorCall> op;
    mutable std::atomic<double> seconds;
  };
  struct Run {
    Frame& frame;
    transaction::Transaction* transaction;
  };

  [[nodiscard]] std::optional<Miss> test(const plan::Test& test, const Frame& frame) const;
  [[nodiscard]] std::optional<Miss> run_step(size_t index, Run run) const;
  [[nodiscard]] std::optional<Miss> watch_step(size_t index, Run run) const;
  [[nodiscard]] std::optional<Miss> call_library(size_t index, Run run) const;
  [[nodiscard]] Tensors results_of(size_t index, Tensors operands, Run run) const;
  /// Binds a copy of the tensor that has the layout expected.
  [[nodiscard]] Fit conform(const plan::Binding& binding, const at::Tensor& tensor,
                            Frame& frame) const;

  plan::Plan plan_;
  backend::Backends backends_;
  kernel::SharedCosts costs_;
  Tensors constants_;
  std::vector<Loaded> loaded_;  // by step
  mutable std::atomic<uint64_t> runs_ = 0;
};

}  // namespace pliant::runtime
