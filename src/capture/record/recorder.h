// One capture: the graph being recorded, and the transaction that undoes the run.
#pragma once

#include "aten/tensors.h"
#include "backend/backend.h"
#include "capture/record/examples.h"
#include "capture/record/traced.h"
#include "runtime/trace.h"
#include "transaction/transaction.h"

namespace pliant::capture {

class Stages;
class Taping;

/// What the language that runs the program must supply.
class Frontend {
 public:
  virtual ~Frontend() = default;
  /// The user's file and line.
  [[nodiscard]] virtual std::string where() const = 0;
  /// A front end may pass a symbolic number in a wrapper of its own, or as a tensor that only
  /// labels it.
  [[nodiscard]] virtual c10::SymNode unwrap(const c10::SymNode& node) const = 0;
  [[nodiscard]] virtual c10::SymNode number_behind(const at::Tensor& wrapped) const = 0;
  [[nodiscard]] virtual c10::SymNode wrap_float(const c10::SymNode& node) const = 0;

  /// A front end that cannot see the program come by a tensor makes it an input when an op meets
  /// it.
  [[nodiscard]] virtual at::Tensor stand_in_for(const at::Tensor& /*real*/) const { return {}; }
};

/// What a capture assumes at first, since it costs no guard. If the program could observe that one
/// is false, `Retry` starts the capture again without it.
struct Assumptions {
  bool reshapes_copy = true;       // `reshape` and `contiguous` copy, also where eager's alias
  bool distinct_inputs = true;     // a tensor that arrives twice is two inputs
  bool symbolic_numbers = true;    // every op accepts the front end's numbers as symbols
  bool private_writes = true;      // no custom operator looks at an input that has been written
  bool unread_checkpoints = true;  // nothing depends on the values inside a finished checkpoint
};

struct Retry : std::runtime_error {
  explicit Retry(bool Assumptions::* refuted)
      : runtime_error("the capture must start again"), refuted(refuted) {}
  bool Assumptions::* refuted;
};

struct DimensionSpec {
  bool is_static = false;
  std::optional<shape::Range> range;
};

/// While it lives, the ops of this thread are recorded. Its destructor rolls back their effects,
/// and restores torch's thread-local state.
class Recorder {
 public:
  Recorder(const Frontend& frontend, Assumptions assumptions);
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

  at::Tensor add_input(const at::Tensor& real, const std::string& name,
                       std::span<const DimensionSpec> dims);
  /// The wrapper of a sharded tensor, which is an input for its sizes and its history. It is to be
  /// spread once `local` is an input too.
  at::Tensor add_wrapper(const at::Tensor& real, const at::Tensor& local, const std::string& name,
                         std::span<const DimensionSpec> dims);
  [[nodiscard]] bool is_input(const at::Tensor& traced) const;
  [[nodiscard]] const at::Tensor& input(size_t index) const { return inputs_[index].traced; }
  c10::SymNode add_number(Expr value, const std::string& name);

  /// Ends the capture, and traces the backward. `positions` gets the output spec of each tensor.
  runtime::Trace finish(const Tensors& escaping, std::vector<Expr> numbers,
                        std::vector<size_t>& positions);
  /// A trace with no results that holds only what is checked on entry so far.
  runtime::Trace entry_conditions();

  /// Whether the run has written an input, drawn a random number or called a custom operator.
  [[nodiscard]] bool has_effects() const {
    return transaction_.has_effects() || examples_.has_copies();
  }
  /// What was drawn so far was drawn for real, and is not to be undone.
  void keep_random_state() { transaction_.commit(); }

  /// The ops in between are to be computed again by the backward, which eager does by running the
  /// program again. So they may write nothing older, and draw only if eager would draw the same.
  void begin_checkpoint();
  void end_checkpoint(bool repeats_draws);
  /// After a checkpoint, frees what eager would: all that it has made but its results.
  void release_examples(const Tensors& results);

  [[nodiscard]] bool in_checkpoint() const { return !open_checkpoints_.empty(); }

  /// These nest. Those that are left open end with the capture.
  void enter_inference_mode(bool enabled);
  void leave_inference_mode();

  /// A capture has one device, and today that is always the CPU.
  [[nodiscard]] const backend::Backend& backend() const { return backend_; }
  transaction::Transaction& transaction() { return transaction_; }
  Examples& examples() { return examples_; }
  Stages& stages() { return *stages_; }
  Taping& taping() { return *taping_; }
  Builder& builder() { return builder_; }
  Facts& facts() { return builder_.facts(); }
  [[nodiscard]] const Frontend& frontend() const { return frontend_; }
  [[nodiscard]] const Assumptions& assumptions() const { return assumptions_; }
  [[nodiscard]] const std::shared_ptr<const Owner>& owner() const { return owner_; }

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

  /// To be called before eager writes to the tensor's example.
  void prepare_write(const Traced& target);
  void write(Traced& target, Val value);
  /// Has the plan put an input's present contents in its memory, for an op that may look there.
  void write_back(Memory& memory);
  void write_back_inputs();
  /// Notes that an op has read or written this memory, and would do so again in another attempt.
  void touch(const Memory& memory);
  /// Whether what a custom operator writes to these must be undone for another attempt.
  [[nodiscard]] bool needs_undo(const Tensors& targets) const;
  /// Turns the guesses about this memory's aliases into guards.
  void settle(const Memory& memory);

  /// The positions of the true elements of each mask that has indexed something, by its value.
  std::unordered_map<ir::ValueId, at::Tensor> true_positions;

  /// The first reason to stop that an op met. Torch or the program may swallow the exception
  /// itself.
  std::exception_ptr failure;
  /// Whether that came from running an op for real, so that eager fails there too.
  bool eager_fails = false;

 private:
  friend class Finisher;
  struct Input {
    at::Tensor real;
    at::Tensor traced;
    Val first;     // its contents on entry
    Val resident;  // the latest version that has been written back
    bool is_touched = false;
  };

  at::Tensor add_input(const at::Tensor& real, const at::Tensor& example, const std::string& name,
                       std::span<const DimensionSpec> dims);
  runtime::Trace start_trace();

  const Frontend& frontend_;
  const backend::Backend& backend_ = backend::Backend::of(c10::kCPU);
  Assumptions assumptions_;
  Builder builder_;
  std::shared_ptr<const Owner> owner_;
  std::vector<Input> inputs_;
  std::vector<Expr> numbers_;
  std::unique_ptr<Taping> taping_;
  std::unique_ptr<Stages> stages_;
  struct Checkpoint {
    size_t first_node;
    ir::ValueId first_value;
  };
  std::vector<Checkpoint> open_checkpoints_;
  std::vector<passes::JointGraph::Span> checkpoints_;
  Examples examples_;
  transaction::Transaction transaction_{transaction::Transaction::Kind::Capture};
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutogradState autograd_;
  at::ScalarType autocast_dtype_;
  bool autocast_caches_;
  int autocast_depth_;
  std::vector<std::unique_ptr<c10::InferenceMode>> inference_modes_;
  Recorder* outer_;
};

/// Their values in the call being captured.
Dims hints_of(const Sizes& list);

/// The dtype of a tensor that a plan can hold. Refuses any other tensor.
DType dtype_of(const at::Tensor& example);

}  // namespace pliant::capture
