#include "python/observer/instructions.h"

#include "capture/record/writes.h"
#include "python/observer/calls.h"
#include "python/observer/imports.h"
#include "python/observer/indexing.h"
#include "python/observer/locks.h"
#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Action = Instruction::Action;

/// Its lock only saves a second thread from computing the value again.
bool is_cached_property(Frame frame) {
  static const handle getter =
      lookup(as_type(import_name("functools", "cached_property")), "__get__");
  return frame.function().is(getter);
}

void load_global(PythonState& state, Frame frame, handle name) {
  if (!PyDict_CheckExact(frame.globals().ptr()))
    throw Refusal("a function's globals are not a plain dict");
  if (!read_item(state, frame.globals(), name)) read_item(state, frame.builtins(), name);
}

void use_cell(PythonState& state, Frame frame, const Instruction& instruction) {
  constexpr Py_ssize_t kContents = offsetof(PyCellObject, ob_ref);
  const handle cell = frame.local(instruction.first);
  if (!state.objects.knows(cell)) return;
  if (instruction.action == Action::LoadCell || instruction.deletes)
    read_field(state, cell, kContents, py::str(instruction.name), true);
  if (instruction.action == Action::StoreCell) state.writes.write_field(cell, kContents);
  frame.set_local(instruction.first, state.objects.cell_for(cell));
}

void load_attribute(PythonState& state, Activation& active, handle name) {
  const Frame frame = active.frame;
  frame.replace(0, without_detour(frame.peek(0)));  // `from a import b` leaves one
  for (const TensorKind* kind : TensorKind::all) {
    if (const object other = kind->redirect_attribute(state, frame.peek(0), name))
      frame.replace(0, other);
  }
  frame.replace(0, specialize(frame.peek(0)));
  active.on_tensors = is_tensor(frame.peek(0));
  active.swap = before_attribute_read(state, frame.peek(0), name);
  if (active.swap.detour)
    frame.replace(0, with_detour(frame.peek(0), std::exchange(active.swap, {}).detour));
}

void store_attribute(PythonState& state, Frame frame, const Instruction& instruction) {
  static const handle name_space = import_name("types", "SimpleNamespace");
  const handle value = instruction.deletes ? handle() : frame.peek(1);
  if (!write_attribute(state, frame.peek(0), instruction.name, value)) return;
  const object scratch = name_space();  // for the instruction to work on
  py::setattr(scratch, instruction.name, py::none());
  frame.replace(0, scratch);
}

/// If the container's method is one that the interpreter would run unobserved, has Python call it.
void route_subscript(Frame frame, const char* method) {
  static const handle by_method = import_name("pliant._shims.special", "ByMethod");
  const handle container = frame.peek(1);
  if (is_mutable(type_of(container)) && !is_tensor(container) &&
      is_foreign_method(lookup(type_of(container), method)))
    frame.replace(1, by_method(container));
}

/// If the instruction makes a string that differs from call to call, has it yield a text.
bool keep_text(PythonState& state, Activation& active, const Instruction& instruction) {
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
  active.text = make_text(state, function, tuple_of(&PyTuple_Type, operands));
  if (!active.text) return false;
  for (int i = 0; i < instruction.count; ++i) frame.replace(i, py::str());
  if (instruction.action == Action::Modulo) frame.replace(0, py::tuple());
  return true;
}

void compare_identity(PythonState& state, Frame frame) {
  const handle a = frame.peek(1);
  const handle b = frame.peek(0);
  if (a.is(b)) return;
  if (state.objects.original(a).is(state.objects.original(b))) {
    frame.replace(1, b);
    return;
  }
  if (const handle real = state.inputs.real_tensor(a); real && real.is(state.inputs.real_tensor(b)))
    throw capture::Retry(&capture::Assumptions::distinct_inputs);
  if ((state.objects.knows(a) && state.objects.knows(b) && type_of(a) == type_of(b)) ||
      (state.inputs.real_tensor(a) && state.inputs.real_tensor(b))) {
    guard_distinct(state, a);
  }
  const auto kind = [](handle value) { return type_of(example_of(value)); };
  if (kind(a) == kind(b) &&
      (is_symbolic(a) || is_symbolic(b) || state.sources.source_behind(a) >= 0 ||
       state.sources.source_behind(b) >= 0)) {
    if (guard_is(state, a, b)) frame.replace(1, b);
    return;
  }
  // Whether a reshape is the very tensor that it was made from is an aliasing that can be seen.
  if (!is_tensor(a) || !is_tensor(b)) return;
  const capture::Traced* first = capture::Traced::of(THPVariable_Unpack(a.ptr()));
  const capture::Traced* second = capture::Traced::of(THPVariable_Unpack(b.ptr()));
  if (first != nullptr && second != nullptr &&
      first->window().memory->pending == second->window().memory->pending)
    capture::settle_aliases(state.recorder, *first->window().memory);
}

void test_membership(PythonState& state, handle item, handle container) {
  if (is_simple_lookup(container, item)) {
    read_item(state, container, item);
    return;
  }
  expose(state, container,
         PyDict_Check(container.ptr()) || categorize(container) == Category::Plain ? Depth::Top
                                                                                   : Depth::Equal);
  expose(state, item, Depth::Equal);
}

}  // namespace

void begin_instruction(Observer& observer, Activation& active, const Instruction& instruction) {
  const Frame frame = active.frame;
  PythonState& state = observer.state();
  const auto top_has_tensor = [&](int count) {
    return is_tensor(frame.peek(0)) || (count > 1 && is_tensor(frame.peek(1)));
  };
  switch (instruction.action) {
    case Action::Harmless:
    case Action::Poll:
    case Action::MakeFunction:
    case Action::Raise: break;
    case Action::Import: active.imported = name_imported_by(state, frame, instruction.name); break;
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
    case Action::LoadGlobal: load_global(state, frame, instruction.name); break;
    case Action::StoreGlobal:
      before_item_write(state, frame.globals(), instruction.name, instruction.deletes);
      break;
    case Action::LoadCell:
    case Action::StoreCell: use_cell(state, frame, instruction); break;
    case Action::LoadAttribute: load_attribute(state, active, instruction.name); break;
    case Action::LoadInherited:
      if (!frame.peek(2).is(as_object(&PySuper_Type))) throw Refusal("it has replaced `super`");
      active.swap = before_attribute_read(state, frame.peek(2)(frame.peek(1), frame.peek(0)),
                                          instruction.name);
      break;
    case Action::Slice: {
      static const handle sliced = import_name("pliant._shims", "Sliced");
      frame.replace(2, sliced(frame.peek(2)));
      break;
    }
    case Action::StoreAttribute: store_attribute(state, frame, instruction); break;
    case Action::LoadItem:
      for (const TensorKind* kind : TensorKind::all) {
        if (const object other = kind->redirect_item(frame.peek(1))) frame.replace(1, other);
      }
      route_subscript(frame, "__getitem__");
      keep_index_symbolic(state, frame);
      active.swap = before_item_read(state, frame.peek(1), frame.peek(0));
      active.on_tensors = top_has_tensor(2);
      break;
    case Action::StoreItem:
      route_subscript(frame, instruction.deletes ? "__delitem__" : "__setitem__");
      keep_index_symbolic(state, frame);
      before_item_write(state, frame.peek(1), frame.peek(0), instruction.deletes);
      active.on_tensors = top_has_tensor(2);
      if (!instruction.deletes && (is_tensor(frame.peek(1)) || PySlice_Check(frame.peek(0).ptr())))
        expose(state, frame.peek(2), is_tensor(frame.peek(1)) ? Depth::Data : Depth::Top);
      if (!instruction.deletes && is_plain_index_put(frame.peek(1), frame.peek(0), frame.peek(2))) {
        static const handle writer = import_name("pliant._shims", "IndexedWrite");
        frame.replace(1, writer(frame.peek(1)));
      }
      break;
    case Action::Format:
    case Action::Join:
      if (keep_text(state, active, instruction)) break;
      for (int i = 0; i < instruction.count; ++i) expose(state, frame.peek(i), Depth::All);
      break;
    case Action::Add:
      if (PyUnicode_Check(frame.peek(0).ptr()) && keep_text(state, active, instruction)) break;
      [[fallthrough]];
    case Action::Operate:
      active.on_tensors = top_has_tensor(instruction.count);
      for (int i = 0; i < instruction.count; ++i) expose(state, frame.peek(i), Depth::Top);
      break;
    case Action::Modulo:
      if (keep_text(state, active, instruction)) break;
      [[fallthrough]];
    case Action::Compare:
      active.on_tensors = top_has_tensor(2);
      for (int i = 0; i < 2; ++i) {
        const Depth depth = instruction.action == Action::Compare ? Depth::Equal : Depth::All;
        expose(state, frame.peek(i), active.on_tensors ? Depth::Top : depth);
      }
      break;
    case Action::Identity: compare_identity(state, frame); break;
    case Action::Contains: test_membership(state, frame.peek(1), frame.peek(0)); break;
    case Action::Test:
      active.on_tensors = top_has_tensor(1);
      if (is_container(categorize(frame.peek(0)))) {
        guard_length(state, frame.peek(0), true);
      } else if (lookup(type_of(frame.peek(0)), "__bool__") ||
                 lookup(type_of(frame.peek(0)), "__len__")) {
        expose(state, frame.peek(0), Depth::Top);
      }
      break;
    case Action::MatchClass:
      frame.replace(2, specialize(frame.peek(2)));
      active.matched = before_class_pattern(state, frame.peek(2), frame.peek(1), instruction.count,
                                            frame.peek(0));
      break;
    case Action::Enter:
      if (is_cached_property(frame)) {
        static const handle no_lock = import_name("contextlib", "nullcontext");
        frame.replace(0, no_lock());
      } else if (const object unlocked = stand_in_for_lock(state, frame.peek(0))) {
        frame.replace(0, unlocked);
      }
      [[fallthrough]];
    case Action::Iterate: expose(state, frame.peek(0), Depth::Top); break;
    case Action::Advance:
      active.advancing = frame.peek(instruction.count);
      expose(state, active.advancing, Depth::Top);
      break;
    case Action::Inspect:
      for (int i = 0; i < instruction.count; ++i)
        expose(state, frame.peek(instruction.first + i * instruction.stride), Depth::Equal);
      break;
    case Action::CallUnpacking:
      for (int i = 0; i < instruction.count; ++i) expose(state, frame.peek(i), Depth::Top);
      [[fallthrough]];
    case Action::Call:
      if (const handle callee = frame.peek(instruction.count + instruction.first);
          PyFunction_Check(callee.ptr()) && !shim_for(observer, callee)) {
        observer.called_directly = callee;
      } else {
        frame.replace(instruction.count + instruction.first, intercept(callee, false));
      }
      break;
  }
}

void finish_instruction(Observer& observer, Activation& active) {
  PythonState& state = observer.state();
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
  if (active.last == Action::MakeFunction) observer.note_born(frame.peek(0));
  if (const object name = std::exchange(active.imported, {})) guard_import(state, name);
  if (active.last == Action::Import) pin(state, frame.peek(0));
  active.advancing = {};
  active.on_tensors = false;
}

}  // namespace pliant::python
