// The graph that one capture is recording, and the traced tensors and numbers that stand for its
// values.
#pragma once

#include "backend/backend.h"
#include "capture/record/assumptions.h"
#include "capture/record/checkpoints.h"
#include "capture/record/examples.h"
#include "capture/record/frontend.h"
#include "capture/record/inputs.h"
#include "capture/record/thread_state.h"
#include "transaction/transaction.h"

namespace pliant::capture {

// The layers above keep these for each capture. See capture/capture.h.
struct Autograd;
class Distribution;

/// While it lives, the ops of this thread are recorded. Its destructor rolls back their effects.
class Recorder {
 public:
  Recorder(const Frontend& frontend, Assumptions assumptions, Autograd& autograd,
           Distribution& distribution);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  /// The recorder of this thread, unless it is paused.
  static Recorder* current();

  /// While it lives, ops run for real and are not recorded.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Recorder* paused_;
    c10::impl::ForceDispatchKeyGuard keys_;
  };

  Builder& builder() { return builder_; }
  Facts& facts() { return builder_.facts(); }
  Inputs& inputs() { return inputs_; }
  Checkpoints& checkpoints() { return checkpoints_; }
  Examples& examples() { return examples_; }
  transaction::Transaction& transaction() { return transaction_; }
  ThreadState& thread_state() { return thread_state_; }
  Autograd& autograd() { return autograd_; }
  Distribution& distribution() { return distribution_; }
  [[nodiscard]] const Frontend& frontend() const { return frontend_; }
  [[nodiscard]] const Assumptions& assumptions() const { return assumptions_; }
  [[nodiscard]] const std::shared_ptr<const Owner>& owner() const { return owner_; }
  [[nodiscard]] const backend::Backends& backends() const { return backends_; }
  /// Notes that the capture uses this device. Refuses one with no back end, and a second GPU.
  ir::Device use(c10::Device device);

  // Between torch's symbolic numbers and expressions.
  Expr expr_of(const c10::SymNode& node);
  Expr expr_of(const c10::SymInt& number);
  Expr expr_of(const at::Scalar& number);
  Sizes sizes_of(const at::Tensor& tensor);
  [[nodiscard]] c10::SymNode node_of(Expr e) const {
    return c10::make_intrusive<SizeNode>(owner_, e);
  }
  [[nodiscard]] std::vector<c10::SymInt> sym_ints(const Sizes& sizes) const;

  /// A window on all of a new memory.
  Window window_on(Val root);
  at::Tensor make_tensor(Window window, at::Tensor example);
  /// Describes a tensor that comes from outside the plan, with a new symbol for each size not
  /// given.
  ir::Value describe(const at::Tensor& example, const std::string& name,
                     const std::vector<std::optional<Expr>>& sizes,
                     const std::function<shape::Origin(shape::Field, int)>& origin);

  /// The positions of the true elements of each mask that has indexed something, by its value.
  std::unordered_map<ir::ValueId, at::Tensor> true_positions;

  /// The first reason to stop that an op met. Torch or the program may swallow the exception
  /// itself.
  std::exception_ptr failure;
  /// Whether that came from running an op for real, so that eager fails there too.
  bool eager_fails = false;
  bool aliases_by_strides = false;  // as in runtime::Trace

 private:
  const Frontend& frontend_;
  Assumptions assumptions_;
  Autograd& autograd_;
  Distribution& distribution_;
  backend::Backends backends_;
  Builder builder_;
  std::shared_ptr<const Owner> owner_;
  Inputs inputs_{*this};
  Checkpoints checkpoints_{*this};
  Examples examples_;
  transaction::Transaction transaction_{transaction::Transaction::Kind::Capture};
  ThreadState thread_state_;
  Recorder* outer_;
};

/// Runs eager code for real, below autograd. If it throws, then eager fails too.
void run_for_real(Recorder& recorder, const std::function<void()>& action);

/// Their values in the call being captured.
Dims hints_of(const Sizes& list);

/// The dtype of a tensor that a plan can hold. Refuses any other tensor.
DType dtype_of(const at::Tensor& example);

}  // namespace pliant::capture
