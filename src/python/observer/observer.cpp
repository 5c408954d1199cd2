#include "python/observer/observer.h"

#include "python/observer/imports.h"
#include "python/observer/instructions.h"
#include "python/observer/model.h"
#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Recorder;
using capture::Refusal;
using Action = Instruction::Action;

thread_local Observer* current_observer = nullptr;

/// Raised to unwind a capture that is given up. A generator that is being closed swallows it.
handle stop_error() {
  static const handle type = PyErr_NewException("pliant.StopCapture", PyExc_GeneratorExit, nullptr);
  return type;
}

}  // namespace

Observer* Observer::current() { return current_observer; }

c10::SymNode Observer::unwrap(const c10::SymNode& node) const { return unwrap_node(node); }
c10::SymNode Observer::number_behind(const at::Tensor& wrapped) const {
  return node_behind(wrapped);
}
c10::SymNode Observer::wrap_float(const c10::SymNode& node) const { return wrap_float_node(node); }

std::string Observer::where() const {
  const auto outside_torch = std::find_if(
      stack_.rbegin(), stack_.rend(),
      [](const Activation& active) { return !active.code->is_torch && !active.code->is_pythons; });
  const auto outside_pliant =
      std::find_if(stack_.rbegin(), stack_.rend(),
                   [](const Activation& active) { return !active.code->is_own; });
  if (outside_pliant == stack_.rend()) return home_;
  const Activation& active = outside_torch != stack_.rend() ? *outside_torch : *outside_pliant;
  return active.code->file + ":" + std::to_string(active.frame.line());
}

std::optional<Frame> Observer::frame(size_t outwards) const {
  return outwards < stack_.size() ? std::optional(stack_[stack_.size() - 1 - outwards].frame)
                                  : std::nullopt;
}

object Observer::run(Recorder& recorder, PythonState& state, handle function,
                     const py::tuple& arguments, const py::dict& keywords) {
  recorder_ = &recorder;
  state_ = &state;
  user_backwards_.emplace(recorder, state);
  Observer* const outer = std::exchange(current_observer, this);
  const auto leave = c10::make_scope_exit([outer] { current_observer = outer; });
  const TraceFunction tracing(trace);
  object result;
  if (!shield([&] { result = follow_call(*this, function, arguments, keywords); })) {
    py::error_already_set error;
    // Its traceback holds the frames, whose cleanup must run now, while it can still be stopped.
    if (!failure && !recorder.failure) raised = error;
    give_up(std::make_exception_ptr(
        Refusal("it raised " + std::string(type_of(error.value())->tp_name))));
  }
  if (recorder.failure) give_up(recorder.failure);
  close_generators();
  return failure ? object() : result;
}

void Observer::close_generators() {
  for (const object& reference : std::exchange(generators_, {})) {
    const object generator = reference();
    if (generator.is_none() || generator.attr("gi_frame").is_none()) continue;
    give_up(std::make_exception_ptr(Refusal("it leaves a generator unfinished")));
    if (!shield([&] { generator.attr("close")(); })) PyErr_Clear();
  }
}

void Observer::give_up(std::exception_ptr reason) {
  if (failure) return;
  failure = recorder_->failure ? recorder_->failure : std::move(reason);
  failed_at = where();
  for (const Activation& active : stack_) {
    const bool is_users = !active.code->is_torch && !active.code->is_pythons;
    failed_in.append(py::make_tuple(active.code->code, active.frame.line(), is_users));
  }
}

bool Observer::shield(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (...) {
    give_up(std::current_exception());
    PyErr_SetNone(stop_error().ptr());
  }
  return false;
}

int Observer::trace(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
  Observer& self = *current_observer;
  const auto notify = [&](const std::function<void()>& handler) {
    if (self.shield(handler)) return;
    // Only an instruction may raise. The next one will.
    const py::error_already_set error;
    self.give_up(std::make_exception_ptr(error));
  };
  if (event == PyTrace_CALL) notify([&] { self.on_call(Frame(frame)); });
  if (event == PyTrace_RETURN) notify([&] { self.on_return(argument); });
  if (event == PyTrace_EXCEPTION && self.ignored_frames_ == 0)
    notify([&] { self.on_exception(PyTuple_GET_ITEM(argument, 1)); });
  if (event != PyTrace_OPCODE) return 0;
  if (self.recorder_->failure) self.give_up(self.recorder_->failure);
  if (is_interrupted()) self.give_up(std::make_exception_ptr(Refusal("it is interrupted", true)));
  if (!self.failure) notify([&] { self.on_instruction(); });
  if (!self.failure) return 0;
  // Raising at every instruction unwinds the stack without running a handler or a `finally`.
  PyErr_SetNone(stop_error().ptr());
  return -1;
}

const ObservedCode& Observer::code_of(PyCodeObject* code) {
  const auto folder = [](const char* package) {
    return py::str(import_name(package, "__path__")[py::int_(0)]).cast<std::string>() + "/";
  };
  static const std::string torch_folder = folder("torch");
  static const std::string own_folder = folder("pliant");
  if (const auto it = codes_.find(code); it != codes_.end()) return it->second;
  const std::string file = py::str(code->co_filename);
  const bool is_import = file.starts_with("<frozen importlib") ||
                         file.ends_with("/importlib/__init__.py") ||
                         // Torch loads an operator when it is first named.
                         (file == torch_folder + "_ops.py" &&
                          PyUnicode_CompareWithASCIIString(code->co_name, "__getattr__") == 0);
  const bool is_library = file.starts_with(torch_folder) || file.starts_with(own_folder);
  static const std::string pythons_folder = folder("json").substr(0, folder("json").rfind("json/"));
  const bool is_pythons =
      file.starts_with("<frozen ") ||
      (file.starts_with(pythons_folder) && !file.starts_with(pythons_folder + "site-packages"));
  // Torch's own functions of this name only pass the program's question on.
  const bool must_act_as_eager =
      file.starts_with(torch_folder) &&
      PyUnicode_CompareWithASCIIString(code->co_name, "is_compiling") != 0;
  return codes_[code] = {borrow(reinterpret_cast<PyObject*>(code)),
                         steal(PyCode_GetCode(code)),
                         file,
                         is_library,
                         file.starts_with(own_folder),
                         is_pythons,
                         is_import,
                         must_act_as_eager};
}

void Observer::on_call(Frame frame) {
  PyCodeObject* raw = frame.code();
  ++ignored_frames_;
  frame.trace_instructions(false);
  if (pause_ && !for_real_ && PyUnicode_CompareWithASCIIString(raw->co_name, "<module>") == 0)
    run_for_real(frame);
  // Python that runs under an op, or sets up a number, is no part of the program.
  if (ignored_frames_ > 1 || Recorder::current() != recorder_ ||
      (raw->co_argcount > 0 && !frame.generator() && claim_number(raw, frame.local(0))) ||
      substitutes.takes_frame(*this, frame))
    return;
  const ObservedCode& code = code_of(raw);
  const bool fills_cache = frame.function().is(cached_function);
  const bool is_in_import = !stack_.empty() && stack_.back().last == Action::Import;
  if (code.is_import || fills_cache || is_in_import) {
    if (!fills_cache && !is_in_import && code.file.find("importlib") != std::string::npos)
      imported_ = name_passed_to(frame);
    pause_.emplace();
    if (fills_cache) run_for_real(frame);
    return;
  }
  --ignored_frames_;
  frame.trace_instructions(true);
  stack_.push_back({frame, &code, frame.function().is(std::exchange(called_directly, {}))});
  if (!failure) enter(frame);
}

/// Gives a frame the stand-ins for what reaches it with no instruction.
void Observer::enter(Frame frame) {
  if (!born_functions_.contains(frame.function().ptr())) {
    const std::vector<object>& defaults = read_function(*state_, frame.function());
    const int parameters = frame.code()->co_argcount + frame.code()->co_kwonlyargcount;
    for (int i = 0; i < parameters; ++i) {
      const handle local = frame.local(i);
      for (size_t k = 0; local && k < defaults.size(); k += 2) {
        if (local.is(defaults[k])) {
          frame.set_local(i, defaults[k + 1]);
        } else if (PyCell_Check(local.ptr()) && !state_->objects.knows(local) &&
                   PyCell_GET(local.ptr()) == defaults[k].ptr()) {
          check(PyCell_Set(local.ptr(), defaults[k + 1].ptr()));
        }
      }
    }
  }
  const object globals = stand_in_of(*state_, frame.globals());
  frame.set_namespaces(globals, stand_in_of(*state_, frame.builtins()));
  // C code notes there which warnings it has shown, and those of a capture are not shown.
  static const handle registry = PyUnicode_InternFromString("__warningregistry__");
  if (const handle shown = get_item(globals, registry);
      shown && shown.is(get_item(state_->objects.original(globals), registry)))
    set_item(globals, registry, nullptr);
}

/// A module's body and a cached function run once, so they are not replayed: they run now, for
/// real. They then come before the rest of the call, which is right only if it has had no effect so
/// far.
void Observer::run_for_real(Frame frame) {
  if (failure || recorder_->transaction().has_effects() || recorder_->examples().has_copies() ||
      state_->writes.has_written(false)) {
    frame.trace_instructions(true);  // to stop it at its first
    throw WarmUp("it fills a cache or imports a module after it has changed something");
  }
  for_real_.emplace(recorder_->thread_state());
}

void Observer::end_pause(handle value) {
  const bool was_for_real = for_real_.has_value();
  const object imported = std::exchange(imported_, {});
  for_real_.reset();
  if (was_for_real && value) load_tensor_kinds();
  if (was_for_real) recorder_->transaction().commit();  // what it has drawn is not to be undone
  pause_.reset();
  if (was_for_real && !state_->objects.catch_up())
    throw WarmUp("a cached function or an import changes what it has read");
  if (failure || (!stack_.empty() && stack_.back().last == Action::Import)) return;
  if (imported) guard_import(*state_, imported);
  if (value && categorize(value) == Category::Plain && (!was_for_real || imported))
    pin(*state_, value);
}

void Observer::on_return(handle value) {
  if (ignored_frames_ > 0) {
    if (--ignored_frames_ == 0 && pause_) end_pause(value);
    return;
  }
  if (stack_.empty()) return;  // a generator that had not started is being closed
  const Frame frame = stack_.back().frame;
  const bool is_direct = stack_.back().is_direct;
  frame.set_namespaces(stack_.back().globals, stack_.back().builtins);
  stack_.pop_back();
  if (value && frame.generator()) {
    object reference = steal(PyWeakref_NewRef(frame.generator().ptr(), nullptr));
    if (generators_.empty() || !generators_.back().is(reference))
      generators_.push_back(std::move(reference));
  }
  if (!value || failure || !frame.returns_to_c()) return;
  if (!is_direct) fix_text(value);
  // What a generator yields to `sum` or `dict`, or a method returns to `list` or `**`, C looks
  // into.
  const bool to_loop = !stack_.empty() && stack_.back().advancing.is(frame.generator());
  const std::string name = py::str(frame.code()->co_name);
  if (frame.generator() && !to_loop) expose(*state_, value, Depth::Equal);
  if (name == "keys") expose(*state_, value, Depth::Top);
  if (name == "__iter__" && state_->objects.knows(value) && categorize(value) == Category::Opaque)
    expose(*state_, value, Depth::Top);
}

void Observer::on_exception(handle error) {
  if (stack_.empty() || failure) return;
  Activation& active = stack_.back();
  const Action last = std::exchange(active.last, Action::Harmless);
  active.swap = {};
  active.matched.clear();
  active.text = {};
  // Between two instructions, only another thread can have raised, as some timeouts do.
  if (std::exchange(active.is_done, false)) interrupt_with(error);
  if (const object name = std::exchange(active.imported, {})) guard_import(*state_, name);
  raised_on_purpose |= last == Action::Raise;
  // Whether a tensor op raises depends on more than the guards say, so nothing may catch it.
  const bool from_op = PyErr_GivenExceptionMatches(error.ptr(), PyExc_RuntimeError) != 0 ||
                       PyErr_GivenExceptionMatches(error.ptr(), PyExc_IndexError) != 0 ||
                       PyErr_GivenExceptionMatches(error.ptr(), PyExc_Warning) != 0;
  if (recorder_->failure || (active.on_tensors && from_op)) {
    give_up(std::make_exception_ptr(std::runtime_error(py::str(error).cast<std::string>())));
  }
}

void Observer::on_instruction() {
  // A capture sees no write by another thread, so a loop that waits for one would never end.
  constexpr int kMaxIdleInstructions = 10'000'000;
  const size_t nodes = recorder_->builder().graph().nodes.size();
  if (std::exchange(nodes_, nodes) != nodes) idle_instructions_ = 0;
  if (++idle_instructions_ > kMaxIdleInstructions)
    throw Refusal("it runs over " + std::to_string(kMaxIdleInstructions) +
                  " Python instructions with no tensor op");
  Activation& active = stack_.back();
  finish_instruction(*this, active);
  const Instruction instruction =
      active.frame.decode(PyBytes_AS_STRING(active.code->bytecode.ptr()));
  active.last = instruction.action;
  active.is_done = instruction.action == Action::Poll ||
                   (instruction.action == Action::Test && PyBool_Check(active.frame.peek(0).ptr()));
  begin_instruction(*this, active, instruction);
}

}  // namespace pliant::python
