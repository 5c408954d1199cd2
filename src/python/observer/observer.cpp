#include "python/observer/observer.h"

#include "capture/record/writes.h"
#include "python/models/tensor_data.h"
#include "python/observer/imports.h"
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

/// Whether `x[key] = value` indexes by tensors alone, and the value has no dimension to spare.
bool is_plain_index_put(handle x, handle key, handle value) {
  if (!is_tensor(x) || !is_tensor(value)) return false;
  int64_t left = THPVariable_Unpack(x.ptr()).dim();
  int64_t block = 0;
  for (const object& item :
       PyTuple_CheckExact(key.ptr()) ? keys_of(key) : std::vector{borrow(key)}) {
    if (!is_tensor(item)) return false;
    const at::Tensor& index = THPVariable_Unpack(item.ptr());
    const bool is_mask = index.scalar_type() == at::kBool;
    if (index.dim() == 0 || (!is_mask && index.scalar_type() != at::kLong)) return false;
    left -= is_mask ? index.dim() : 1;
    block = std::max(block, is_mask ? 1 : index.dim());
  }
  return block > 0 && left >= 0 && THPVariable_Unpack(value.ptr()).dim() <= left + block;
}

/// Whether `owner.name = value` changes nothing, as at the end of `x.data -= step`.
bool is_own_data(handle owner, handle name, handle value) {
  if (!is_tensor(owner) || !is_tensor(value) ||
      PyUnicode_CompareWithASCIIString(name.ptr(), "data") != 0)
    return false;
  const capture::Traced* a = capture::Traced::of(THPVariable_Unpack(owner.ptr()));
  const capture::Traced* b = capture::Traced::of(THPVariable_Unpack(value.ptr()));
  return a != nullptr && b != nullptr && a->window().memory == b->window().memory &&
         a->window().steps.empty() && b->window().steps.empty();
}

/// Whether `owner.name` is the `wait` of what in eager may be an AsyncCollectiveTensor.
bool awaits(Outside& outside, Recorder& recorder, handle owner, handle name) {
  const auto is = [&](const char* text) {
    return PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0;
  };
  if (!is_tensor(owner) || (!is("wait") && !is("trigger_wait"))) return false;
  outside.guard_class(owner);
  const handle real = outside.real_tensor(owner);
  return real ? type_of(real) == distributed.awaited : recorder.facts().is_distributed;
}

/// Its lock only saves a second thread from computing the value again.
bool is_cached_property(Frame frame) {
  static const handle getter =
      lookup(as_type(import_name("functools", "cached_property")), "__get__");
  return frame.function().is(getter);
}

}  // namespace

Observer* Observer::current() { return current_observer; }

c10::SymNode Observer::unwrap(const c10::SymNode& node) const { return unwrap_node(node); }
c10::SymNode Observer::number_behind(const at::Tensor& wrapped) const {
  return node_behind(wrapped);
}
c10::SymNode Observer::wrap_float(const c10::SymNode& node) const { return wrap_float_node(node); }

std::string Observer::where() const {
  const auto outside_torch =
      std::find_if(stack_.rbegin(), stack_.rend(),
                   [](const Activation& active) { return !active.code->is_torch; });
  if (stack_.empty()) return home_;
  const Activation& active = outside_torch != stack_.rend() ? *outside_torch : stack_.back();
  return active.code->file + ":" + std::to_string(active.frame.line());
}

std::optional<Frame> Observer::frame(size_t outwards) const {
  return outwards < stack_.size() ? std::optional(stack_[stack_.size() - 1 - outwards].frame)
                                  : std::nullopt;
}

object Observer::run(Recorder& recorder, Outside& outside, handle function,
                     const py::tuple& arguments, const py::dict& keywords) {
  recorder_ = &recorder;
  outside_ = &outside;
  user_backwards_.emplace(recorder, outside);
  Observer* const outer = std::exchange(current_observer, this);
  const auto leave = c10::make_scope_exit([outer] { current_observer = outer; });
  const TraceFunction tracing(trace);
  object result;
  if (!shield([&] { result = call(function, arguments, keywords); })) {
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

const Observer::Code& Observer::code_of(PyCodeObject* code) {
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
  // Torch's own functions of this name only pass the program's question on.
  const bool must_act_as_eager =
      file.starts_with(torch_folder) &&
      PyUnicode_CompareWithASCIIString(code->co_name, "is_compiling") != 0;
  return codes_[code] = {borrow(reinterpret_cast<PyObject*>(code)),
                         steal(PyCode_GetCode(code)),
                         file,
                         is_library,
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
      defer_warning_of_op(frame))
    return;
  const Code& code = code_of(raw);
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
  stack_.push_back({frame, &code, frame.function().is(std::exchange(called_directly_, {}))});
  if (!failure) enter(frame);
}

/// Gives a frame the stand-ins for what reaches it with no instruction.
void Observer::enter(Frame frame) {
  if (!born_functions_.contains(frame.function().ptr())) {
    const std::vector<object>& defaults = outside_->enter(frame.function());
    const int parameters = frame.code()->co_argcount + frame.code()->co_kwonlyargcount;
    for (int i = 0; i < parameters; ++i) {
      const handle local = frame.local(i);
      for (size_t k = 0; local && k < defaults.size(); k += 2) {
        if (local.is(defaults[k])) {
          frame.set_local(i, defaults[k + 1]);
        } else if (PyCell_Check(local.ptr()) && !outside_->knows(local) &&
                   PyCell_GET(local.ptr()) == defaults[k].ptr()) {
          check(PyCell_Set(local.ptr(), defaults[k + 1].ptr()));
        }
      }
    }
  }
  const object globals = outside_->stand_in_of(frame.globals());
  frame.set_namespaces(globals, outside_->stand_in_of(frame.builtins()));
  // C code notes there which warnings it has shown, and those of a capture are not shown.
  static const handle registry = PyUnicode_InternFromString("__warningregistry__");
  if (const handle shown = get_item(globals, registry);
      shown && shown.is(get_item(outside_->original(globals), registry)))
    set_item(globals, registry, nullptr);
}

/// A module's body and a cached function run once, so they are not replayed: they run now, for
/// real. They then come before the rest of the call, which is right only if it has had no effect so
/// far.
void Observer::run_for_real(Frame frame) {
  if (failure || recorder_->transaction().has_effects() || recorder_->examples().has_copies() ||
      outside_->has_written(false)) {
    frame.trace_instructions(true);  // to stop it at its first
    throw WarmUp("it fills a cache or imports a module after it has changed something");
  }
  for_real_.emplace();
}

void Observer::end_pause(handle value) {
  const bool was_for_real = for_real_.has_value();
  const object imported = std::exchange(imported_, {});
  for_real_.reset();
  if (was_for_real && value) load_distributed_layer();
  if (was_for_real) recorder_->transaction().commit();  // what it has drawn is not to be undone
  pause_.reset();
  if (was_for_real && !outside_->catch_up())
    throw WarmUp("a cached function or an import changes what it has read");
  if (failure || (!stack_.empty() && stack_.back().last == Action::Import)) return;
  if (imported) guard_import(*outside_, imported);
  if (value && categorize(value) == Category::Plain && (!was_for_real || imported))
    outside_->pin(value);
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
  if (frame.generator() && !to_loop) outside_->expose(value, Depth::Equal);
  if (name == "keys") outside_->expose(value, Depth::Top);
  if (name == "__iter__" && outside_->knows(value) && categorize(value) == Category::Opaque)
    outside_->expose(value, Depth::Top);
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
  if (const object name = std::exchange(active.imported, {})) guard_import(*outside_, name);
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
  Activation& active = stack_.back();
  finish_instruction(active);
  const Instruction instruction =
      active.frame.decode(PyBytes_AS_STRING(active.code->bytecode.ptr()));
  active.last = instruction.action;
  active.is_done = instruction.action == Action::Poll ||
                   (instruction.action == Action::Test && PyBool_Check(active.frame.peek(0).ptr()));
  begin_instruction(active, instruction);
}

void Observer::finish_instruction(Activation& active) {
  const Frame frame = active.frame;
  if (active.swap.real)
    frame.replace(frame.loaded(),
                  std::exchange(active.swap, {}).apply(borrow(frame.peek(frame.loaded()))));
  if (const auto swaps = std::exchange(active.matched, {});
      !swaps.empty() && !frame.peek(0).is_none()) {
    std::vector<object> items = keys_of(frame.peek(0));
    for (size_t i = 0; i < items.size(); ++i) items[i] = swaps.at(i).apply(items[i]);
    frame.replace(0, tuple_of(&PyTuple_Type, items));
  }
  if (active.text) frame.replace(0, std::exchange(active.text, {}));
  if (active.last == Action::MakeFunction)
    born_functions_[frame.peek(0).ptr()] = borrow(frame.peek(0));
  if (const object name = std::exchange(active.imported, {})) guard_import(*outside_, name);
  if (active.last == Action::Import) outside_->pin(frame.peek(0));
  active.advancing = {};
  active.on_tensors = false;
}

void Observer::load_global(Frame frame, handle name) {
  if (!PyDict_CheckExact(frame.globals().ptr()))
    throw Refusal("a function's globals are not a plain dict");
  if (!outside_->item(frame.globals(), name)) outside_->item(frame.builtins(), name);
}

void Observer::use_cell(Frame frame, const Instruction& instruction) {
  constexpr Py_ssize_t kContents = offsetof(PyCellObject, ob_ref);
  const handle cell = frame.local(instruction.first);
  if (!outside_->knows(cell)) return;
  if (instruction.action == Action::LoadCell || instruction.deletes)
    outside_->field(cell, kContents, py::str(instruction.name), true);
  if (instruction.action == Action::StoreCell) outside_->write_field(cell, kContents);
  frame.set_local(instruction.first, outside_->cell_for(cell));
}

void Observer::load_attribute(Activation& active, handle name) {
  const Frame frame = active.frame;
  frame.replace(0, specialize(without_detour(frame.peek(0))));  // `from a import b` leaves one
  if (awaits(*outside_, *recorder_, frame.peek(0), name)) {
    static const handle arrived = import_name("pliant._distributed", "Arrived");
    frame.replace(0, arrived(frame.peek(0)));
  }
  active.on_tensors = is_tensor(frame.peek(0));
  active.swap = before_attribute_read(*outside_, frame.peek(0), name);
  if (active.swap.detour)
    frame.replace(0, with_detour(frame.peek(0), std::exchange(active.swap, {}).detour));
}

void Observer::store_attribute(Frame frame, const Instruction& instruction) {
  static const handle name_space = import_name("types", "SimpleNamespace");
  const handle value = instruction.deletes ? handle() : frame.peek(1);
  if (!(value && is_own_data(frame.peek(0), instruction.name, value)) &&
      !write_attribute(*outside_, frame.peek(0), instruction.name, value))
    return;
  const object scratch = name_space();  // for the instruction to work on
  py::setattr(scratch, instruction.name, py::none());
  frame.replace(0, scratch);
}

/// If the container's method is one that the interpreter would run unobserved, has Python call it.
void Observer::route_subscript(Frame frame, const char* method) {
  static const handle by_method = import_name("pliant._shims.special", "ByMethod");
  const handle container = frame.peek(1);
  if (is_mutable(type_of(container)) && !is_tensor(container) &&
      is_foreign_method(lookup(type_of(container), method)))
    frame.replace(1, by_method(container));
}

/// If the instruction makes a string that differs from call to call, has it yield a text.
bool Observer::keep_text(Activation& active, const Instruction& instruction) {
  static const handle format = import_name("pliant._shims.output", "format_value");
  static const handle join = import_name("pliant._shims.output", "join");
  static const handle modulo = import_name("operator", "mod");
  const Frame frame = active.frame;
  std::vector<object> operands;
  for (int i = instruction.count; i-- > 0;) operands.push_back(borrow(frame.peek(i)));
  const auto is_string = [](const object& x) {
    return PyUnicode_CheckExact(x.ptr()) || is_text(x);
  };
  handle function = join;
  if (instruction.action == Action::Format) {
    function = format;
    operands.insert(operands.begin(), py::int_(instruction.first));
  } else if (instruction.action == Action::Modulo) {
    function = modulo;
    if (!is_string(operands[0])) return false;
  } else if (!std::ranges::all_of(operands, is_string)) {
    return false;
  }
  active.text = make_text(*outside_, function, tuple_of(&PyTuple_Type, operands));
  if (!active.text) return false;
  for (int i = 0; i < instruction.count; ++i) frame.replace(i, py::str());
  if (instruction.action == Action::Modulo) frame.replace(0, py::tuple());
  return true;
}

void Observer::compare_identity(Frame frame) {
  const handle a = frame.peek(1);
  const handle b = frame.peek(0);
  if (a.is(b)) return;
  if (outside_->original(a).is(outside_->original(b))) {
    frame.replace(1, b);
    return;
  }
  if (const handle real = outside_->real_tensor(a); real && real.is(outside_->real_tensor(b)))
    throw capture::Retry(&capture::Assumptions::distinct_inputs);
  if ((outside_->knows(a) && outside_->knows(b) && type_of(a) == type_of(b)) ||
      (outside_->real_tensor(a) && outside_->real_tensor(b))) {
    outside_->guard_distinct(a);
  }
  const auto kind = [](handle value) { return type_of(example_of(value)); };
  if (kind(a) == kind(b) && (is_symbolic(a) || is_symbolic(b) || outside_->source_behind(a) >= 0 ||
                             outside_->source_behind(b) >= 0)) {
    if (outside_->guard_is(a, b)) frame.replace(1, b);
    return;
  }
  // Whether a reshape is the very tensor that it was made from is an aliasing that can be seen.
  if (is_tensor(a) && is_tensor(b)) {
    const capture::Memory& first =
        *capture::Traced::of(THPVariable_Unpack(a.ptr()))->window().memory;
    if (first.pending == capture::Traced::of(THPVariable_Unpack(b.ptr()))->window().memory->pending)
      capture::settle_aliases(*recorder_, first);
  }
}

/// Torch's indexing fixes a symbolic integer, also in a list, and a slice's bound that is a tensor.
/// It keeps each symbolic in the other form.
void Observer::keep_index_symbolic(Frame frame) {
  static const handle scalar_tensor = import_name("torch", "scalar_tensor");
  const handle key = frame.peek(0);
  const bool is_tuple = PyTuple_CheckExact(key.ptr());
  if (!is_tensor(frame.peek(1))) return;
  outside_->expose(key, Depth::Data);
  if (const object index = index_from_list(key); !index.is(key)) {
    frame.replace(0, index);
    return;
  }
  if (!is_tuple && !is_symbolic(key) && !PySlice_Check(key.ptr())) return;
  std::vector<object> indices = is_tuple ? keys_of(key) : std::vector{borrow(key)};
  for (object& index : indices) {
    index = index_from_list(index);
    if (is_symbolic(index) && PyIndex_Check(index.ptr()) != 0)
      index = scalar_tensor(index, py::arg("dtype") = at::kLong);
    if (!PySlice_Check(index.ptr())) continue;
    std::vector<object> bounds = keys_of(index);
    for (object& bound : bounds) {
      if (is_tensor(bound) &&
          at::isIntegralType(THPVariable_Unpack(bound.ptr()).scalar_type(), false))
        bound = to_python(recorder_->expr_of(THPVariable_Unpack(bound.ptr()).item()));
    }
    index = tuple_of(&PySlice_Type, bounds);
  }
  frame.replace(0, tuple_of(&PyTuple_Type, indices));
}

void Observer::test_membership(handle item, handle container) {
  if (is_simple_lookup(container, item)) {
    outside_->item(container, item);
    return;
  }
  outside_->expose(container,
                   PyDict_Check(container.ptr()) || categorize(container) == Category::Plain
                       ? Depth::Top
                       : Depth::Equal);
  outside_->expose(item, Depth::Equal);
}

void Observer::begin_instruction(Activation& active, const Instruction& instruction) {
  const Frame frame = active.frame;
  Outside& outside = *outside_;
  const auto top_has_tensor = [&](int count) {
    return is_tensor(frame.peek(0)) || (count > 1 && is_tensor(frame.peek(1)));
  };
  switch (instruction.action) {
    case Action::Harmless:
    case Action::Poll:
    case Action::MakeFunction:
    case Action::Raise: break;
    case Action::Import:
      active.imported = name_imported_by(outside, frame, instruction.name);
      break;
    case Action::Unsupported:
      throw Refusal("it runs the instruction " +
                    std::string(py::str(py::module_::import("opcode").attr(
                        "opname")[py::int_(instruction.count)])) +
                    ": class definitions, `async` and `exec` are not followed");
    case Action::Return:
      // These must return the very type.
      if (is_symbolic(frame.peek(0)) &&
          std::ranges::any_of(
              std::array{"__float__", "__int__", "__index__", "__hash__"}, [&](const char* name) {
                return PyUnicode_CompareWithASCIIString(frame.code()->co_name, name) == 0;
              })) {
        frame.replace(0, specialize(frame.peek(0)));
      }
      break;
    case Action::LoadGlobal: load_global(frame, instruction.name); break;
    case Action::StoreGlobal:
      before_item_write(outside, frame.globals(), instruction.name, instruction.deletes);
      break;
    case Action::LoadCell:
    case Action::StoreCell: use_cell(frame, instruction); break;
    case Action::LoadAttribute: load_attribute(active, instruction.name); break;
    case Action::LoadInherited:
      if (!frame.peek(2).is(as_object(&PySuper_Type))) throw Refusal("it has replaced `super`");
      active.swap = before_attribute_read(outside, frame.peek(2)(frame.peek(1), frame.peek(0)),
                                          instruction.name);
      break;
    case Action::Slice: {
      static const handle sliced = import_name("pliant._shims", "Sliced");
      frame.replace(2, sliced(frame.peek(2)));
      break;
    }
    case Action::StoreAttribute: store_attribute(frame, instruction); break;
    case Action::LoadItem:
      if (type_of(frame.peek(1)) == distributed.mesh) {
        static const handle sliced = import_name("pliant._distributed.groups", "SlicedMesh");
        frame.replace(1, sliced(frame.peek(1)));
      }
      route_subscript(frame, "__getitem__");
      keep_index_symbolic(frame);
      active.swap = before_item_read(outside, frame.peek(1), frame.peek(0));
      active.on_tensors = top_has_tensor(2);
      break;
    case Action::StoreItem:
      route_subscript(frame, instruction.deletes ? "__delitem__" : "__setitem__");
      keep_index_symbolic(frame);
      before_item_write(outside, frame.peek(1), frame.peek(0), instruction.deletes);
      active.on_tensors = top_has_tensor(2);
      if (!instruction.deletes && (is_tensor(frame.peek(1)) || PySlice_Check(frame.peek(0).ptr())))
        outside.expose(frame.peek(2), is_tensor(frame.peek(1)) ? Depth::Data : Depth::Top);
      if (!instruction.deletes && is_plain_index_put(frame.peek(1), frame.peek(0), frame.peek(2))) {
        static const handle writer = import_name("pliant._shims", "IndexedWrite");
        frame.replace(1, writer(frame.peek(1)));
      }
      break;
    case Action::Format:
    case Action::Join:
      if (keep_text(active, instruction)) break;
      for (int i = 0; i < instruction.count; ++i) outside.expose(frame.peek(i), Depth::All);
      break;
    case Action::Add:
      if (PyUnicode_Check(frame.peek(0).ptr()) && keep_text(active, instruction)) break;
      [[fallthrough]];
    case Action::Operate:
      active.on_tensors = top_has_tensor(instruction.count);
      for (int i = 0; i < instruction.count; ++i) outside.expose(frame.peek(i), Depth::Top);
      break;
    case Action::Modulo:
      if (keep_text(active, instruction)) break;
      [[fallthrough]];
    case Action::Compare:
      active.on_tensors = top_has_tensor(2);
      for (int i = 0; i < 2; ++i) {
        const Depth depth = instruction.action == Action::Compare ? Depth::Equal : Depth::All;
        outside.expose(frame.peek(i), active.on_tensors ? Depth::Top : depth);
      }
      break;
    case Action::Identity: compare_identity(frame); break;
    case Action::Contains: test_membership(frame.peek(1), frame.peek(0)); break;
    case Action::Test:
      active.on_tensors = top_has_tensor(1);
      if (is_container(categorize(frame.peek(0)))) {
        outside.guard_length(frame.peek(0), true);
      } else if (lookup(type_of(frame.peek(0)), "__bool__") ||
                 lookup(type_of(frame.peek(0)), "__len__")) {
        outside.expose(frame.peek(0), Depth::Top);
      }
      break;
    case Action::MatchClass:
      frame.replace(2, specialize(frame.peek(2)));
      active.matched = before_class_pattern(outside, frame.peek(2), frame.peek(1),
                                            instruction.count, frame.peek(0));
      break;
    case Action::Enter:
      if (is_cached_property(frame)) {
        static const handle no_lock = import_name("contextlib", "nullcontext");
        frame.replace(0, no_lock());
      }
      [[fallthrough]];
    case Action::Iterate: outside.expose(frame.peek(0), Depth::Top); break;
    case Action::Advance:
      active.advancing = frame.peek(instruction.count);
      outside.expose(active.advancing, Depth::Top);
      break;
    case Action::Inspect:
      for (int i = 0; i < instruction.count; ++i)
        outside.expose(frame.peek(instruction.first + i * instruction.stride), Depth::Equal);
      break;
    case Action::CallUnpacking:
      for (int i = 0; i < instruction.count; ++i) outside.expose(frame.peek(i), Depth::Top);
      [[fallthrough]];
    case Action::Call:
      if (const handle callee = frame.peek(instruction.count + instruction.first);
          PyFunction_Check(callee.ptr()) && !shim_for(callee)) {
        called_directly_ = callee;
      } else {
        frame.replace(instruction.count + instruction.first, intercept(callee, false));
      }
      break;
  }
}

}  // namespace pliant::python
