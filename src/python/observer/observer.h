// Watches the Python that runs during a capture, frame by frame. instructions.h has what it does at
// each instruction, and calls.h how it follows a call of C code.
#pragma once

#include "python/cpython/lock.h"
#include "python/effects/user_backwards.h"
#include "python/observer/attributes.h"
#include "python/observer/interruptions.h"

namespace pliant::python {

/// Something must be set up for real, and the capture is in no state for that. Once this call has
/// run eagerly, the next one can be captured.
struct WarmUp : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ObservedCode {
  object code;
  object bytecode;
  std::string file;
  bool is_torch;  // or pliant's
  bool is_own;
  bool is_pythons;  // of the standard library
  bool is_import;
  bool must_act_as_eager;
};

/// A frame of the program that is running.
struct Activation {
  Frame frame;
  const ObservedCode* code;
  bool is_direct;  // no C code will see what it returns
  // The frame's own. Meanwhile it has their private copies.
  handle globals = frame.globals();
  handle builtins = frame.builtins();
  bool is_done = !frame.generator();  // the last instruction can no longer raise
  Instruction::Action last = Instruction::Action::Harmless;
  Swap swap;                  // for the result of the last instruction
  std::vector<Swap> matched;  // for the items of that result
  object text;                // to take that result's place
  object imported;            // the name of the module that it imports
  handle advancing;           // the iterator of the last instruction
  bool on_tensors = false;    // the last instruction may have run a tensor op
};

class Observer final : public capture::Frontend {
 public:
  /// `home` is the place to name when no Python is running.
  explicit Observer(std::string home) : home_(std::move(home)) {}
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  /// The innermost observer of this thread, or null.
  static Observer* current();

  /// Runs the function under observation. Returns null, with no Python error set, if that failed.
  object run(capture::Recorder& recorder, PythonState& state, handle function,
             const py::tuple& arguments, const py::dict& keywords);

  PythonState& state() { return *state_; }
  UserBackwards& user_backwards() { return *user_backwards_; }
  capture::Recorder& recorder() { return *recorder_; }

  /// While this is set, a call of that function is a miss in a cache, and runs for real.
  handle cached_function;
  /// The function that is about to be entered with no C code in between.
  handle called_directly;
  /// Notes a function that the program has made, whose defaults need no guards.
  void note_born(handle function) { born_functions_[function.ptr()] = borrow(function); }
  /// Whether the innermost frame is torch's own, and would take another path for a compiler.
  [[nodiscard]] bool must_act_as_eager() const {
    return !stack_.empty() && stack_.back().code->must_act_as_eager;
  }
  /// Whether the innermost frame is in one of torch's files.
  [[nodiscard]] bool is_inside_torch() const {
    return !stack_.empty() && stack_.back().code->is_torch;
  }

  /// Why the run was given up, if it was, and where.
  std::exception_ptr failure;
  std::string failed_at;
  /// For each frame that was running then: its code, its line, and whether it is neither torch's
  /// nor Python's own.
  py::list failed_in;
  /// What the function raised, if it did.
  std::optional<py::error_already_set> raised;
  bool raised_on_purpose = false;
  [[nodiscard]] bool has_started() const { return recorder_ != nullptr; }

  [[nodiscard]] std::string where() const override;
  [[nodiscard]] c10::SymNode unwrap(const c10::SymNode& node) const override;
  [[nodiscard]] c10::SymNode number_behind(const at::Tensor& wrapped) const override;
  [[nodiscard]] c10::SymNode wrap_float(const c10::SymNode& node) const override;

  /// The user's frame that is this many calls out from the innermost one, if it is part of the
  /// capture.
  [[nodiscard]] std::optional<Frame> frame(size_t outwards) const;

  /// Runs an action from a Python callback. If it throws, sets a Python error and returns false.
  bool shield(const std::function<void()>& action);
  /// Notes that the call which the innermost frame is making has succeeded.
  void note_call_returned() { stack_.back().is_done = true; }

 private:
  static int trace(PyObject* unused, PyFrameObject* frame, int event, PyObject* argument);
  void on_call(Frame frame);
  void enter(Frame frame);
  void run_for_real(Frame frame);
  void end_pause(handle value);
  void on_return(handle value);
  void on_exception(handle error);
  void on_instruction();
  void give_up(std::exception_ptr reason);
  void close_generators();
  const ObservedCode& code_of(PyCodeObject* code);

  std::string home_;
  capture::Recorder* recorder_ = nullptr;
  PythonState* state_ = nullptr;
  std::optional<UserBackwards> user_backwards_;
  std::vector<Activation> stack_;
  std::unordered_map<PyCodeObject*, ObservedCode> codes_;
  std::unordered_map<PyObject*, object> born_functions_;
  std::vector<object> generators_;  // weak references
  int ignored_frames_ = 0;
  size_t nodes_ = 0;           // of the graph, at the last instruction
  int idle_instructions_ = 0;  // since it grew
  struct Pause {
    capture::Recorder::Pause recorder;
    CaptureLock::Away away;
  };
  struct ForReal {
    explicit ForReal(capture::ThreadState& state) : lasting(state) {}
    capture::ThreadState::Lasting lasting;
    Interruptible interruptible;
  };
  std::optional<Pause> pause_;       // while those frames run
  std::optional<ForReal> for_real_;  // likewise, if they may change things
  object imported_;                  // the name that they were asked to import
};

}  // namespace pliant::python
