#include "python/state/exposure.h"

#include "python/state/adopt.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

bool compares_by_identity(handle value) {
  return type_of(value)->tp_richcompare == PyBaseObject_Type.tp_richcompare ||
         type_of(value)->tp_richcompare == nullptr;
}

bool has_objects_as_keys(handle container) {
  if (PyODict_Check(container.ptr()) || PyFrozenSet_Check(container.ptr())) return false;
  return std::ranges::any_of(keys_of(container), [](const object& key) {
    return is_tensor(key) || (native_base(type_of(key)) == &PyBaseObject_Type &&
                              type_of(key)->tp_hash == PyBaseObject_Type.tp_hash);
  });
}

void open_list(PythonState& state, Known& known) {
  const handle list = known.copy;
  const Py_ssize_t length = known.old_length >= 0 ? known.old_length : PyList_GET_SIZE(list.ptr());
  state.sources.expect_more(known.source, {Kind::Length, length},
                            "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < length; ++i) {
    const object& stand_in = known.unwritten_contents.emplace_back(
        read_position(state, known, Route::Element, i, PyList_GET_ITEM(list.ptr(), i),
                      state.sources.name_of(known.source) + "[" + std::to_string(i) + "]"));
    check(PyList_SetItem(list.ptr(), i, stand_in.inc_ref().ptr()));
  }
}

void open_deque(PythonState& state, Known& known) {
  const Py_ssize_t length = std::ssize(known.real_contents);
  state.sources.expect_more(known.source, {Kind::Length, length},
                            "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < length; ++i) {
    known.unwritten_contents.push_back(
        adopt(state, {Route::Entry, known.source, i}, known.real_contents[i],
              c10::str(state.sources.name_of(known.source), "[", i, "]")));
  }
  overwrite(known.copy, known.unwritten_contents);
  extend(known.copy, std::exchange(known.appended, {}));
}

void open_keys(PythonState& state, Known& known, handle container) {
  std::vector<object> keys = keys_of(container);
  std::erase_if(keys, [&](const object& key) {
    return get_item(known.overwritten, key).ptr() == Py_False;  // added in this call
  });
  const object expected = tuple_of(&PyTuple_Type, keys);
  state.sources.expect_more(known.source, {Kind::Keys, 0, expected},
                            keys.empty() ? "empty" : "keyed by " + describe(expected));
  for (const object& key : keys) {
    if (!is_constant(key) && !state.sources[pin(state, key)].stand_in.is(key))
      throw Refusal(state.sources.name_of(known.source) + " is keyed by tensors");
    if (!is_constant(key) && state.objects.knows(key)) identify(state, key);
    known.unwritten_contents.push_back(key);
    if (!PyDict_Check(container.ptr())) continue;
    read_item(state, container, key);
    known.unwritten_contents.push_back(borrow(state.objects.read_before(known, key)));
  }
}

/// Keys that are tensors get stand-ins too, and no guard keeps a tensor or a module alive as a key.
void open_by_position(PythonState& state, Known& known) {
  std::vector<object> contents = known.real_contents;
  const Py_ssize_t stride = PyDict_Check(known.copy.ptr()) ? 2 : 1;
  const Py_ssize_t length = std::ssize(contents) / stride;
  state.sources.expect_more(known.source, {Kind::Length, length},
                            "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < std::ssize(contents); ++i) {
    const bool is_key = i % stride == 0;
    if (is_key && is_tensor(contents[i]) && state.recorder.assumptions().distinct_inputs)
      throw capture::Retry(&capture::Assumptions::distinct_inputs);
    const std::string name = c10::str(state.sources.name_of(known.source),
                                      is_key ? ".keys()[" : ".values()[", i / stride, "]");
    contents[i] = adopt(state, {Route::Entry, known.source, i}, contents[i], name);
    if (is_key) expose(state, contents[i], Depth::Equal);
  }
  overwrite(known.copy, contents);
  known.unwritten_contents = std::move(contents);
}

/// The interpreter finds an object's special methods unobserved, and runs them unless they are
/// Python functions.
void check_operators(PythonState& state, handle value) {
  PyTypeObject* type = type_of(value);
  if (!is_mutable(type) || is_text(value)) return;
  const int64_t tag = assign_tag(type);
  if (tag != kNoTag && state.objects.checked_classes.contains(tag)) return;
  for (const handle name : operator_names()) {
    const handle method = lookup(type, name);
    if (is_foreign_method(method))
      throw Refusal(c10::str("the ", std::string(py::str(name)), " of ", describe(value),
                             " cannot be followed"));
    if (method && categorize(method) == Category::Plain) read_class_attribute(state, type, name);
  }
  state.objects.checked_classes.insert(tag);
}

}  // namespace

void open_container(PythonState& state, handle container) {
  Known* known = state.objects.find_copy(container);
  if (known == nullptr) return;
  if (known->is_open) {
    // Each change is preceded by this, so one that a later change undoes is seen here.
    const std::vector<object>& before = known->unwritten_contents;
    if (known->is_written || PyDict_Check(container.ptr())) return;
    known->is_written =
        length_of(container.ptr()) != std::ssize(before) ||
        (PyList_Check(container.ptr()) &&
         !std::ranges::equal(std::span(PySequence_Fast_ITEMS(container.ptr()), before.size()),
                             before, {}, {}, address));
    return;
  }
  const Untraced untraced;  // a key may hash itself in Python
  known->real_contents = contents_of(state.objects.real(*known));
  if (PyList_Check(container.ptr())) {
    open_list(state, *known);
  } else if (is_deque(container)) {
    open_deque(state, *known);
  } else if (known->overwritten.empty() && has_objects_as_keys(container)) {
    open_by_position(state, *known);
  } else {
    open_keys(state, *known, container);
  }
  known->is_open = true;
  if (PyDict_Check(container.ptr())) known->version = dict_version(container.ptr());
  state.writes.watch(*known);
}

void expose(PythonState& state, handle value, Depth depth) {
  std::unordered_set<PyObject*> seen;
  std::vector<object> pending = {borrow(value)};
  while (!pending.empty()) {
    const object next = std::move(pending.back());
    pending.pop_back();
    const Category category = categorize(next);
    fix_text(next);
    if (category == Category::Constant || !seen.insert(next.ptr()).second) continue;
    const auto refuse = [&] {
      return Refusal((state.objects.knows(next)
                          ? state.sources.name_of(state.objects.source_of(next)) + ", which is "
                          : "") +
                     describe(next) + (state.objects.knows(next) ? "," : "") +
                     " is used in a way that cannot be followed");
    };
    if (category == Category::Opaque && state.objects.knows(next)) throw refuse();
    if (is_container(category)) open_container(state, next);
    if (is_container(category) || category == Category::Tuple || category == Category::Plain)
      check_operators(state, next);
    if (depth == Depth::Top) return;
    if (is_container(category) || category == Category::Tuple)
      std::ranges::copy(contents_of(next), std::back_inserter(pending));
    // A view or an iterator leads to containers that are open already, but only at the top.
    const bool is_view = PyDictValues_Check(next.ptr()) || PyDictItems_Check(next.ptr());
    if (is_view || (category == Category::Opaque && PyIter_Check(next.ptr()) != 0 &&
                    !PyGen_Check(next.ptr()))) {
      std::ranges::copy(referents_of(next), std::back_inserter(pending));
    }
    const bool is_value =
        PyLong_Check(next.ptr()) || PyFloat_Check(next.ptr()) || PyUnicode_Check(next.ptr());
    if (depth == Depth::Data && category == Category::Plain && !is_value && !is_tensor_proxy(next))
      throw refuse();
    if (depth == Depth::Data) continue;
    if (category == Category::Tensor) guard_distinct(state, next);
    if (depth == Depth::Equal && PyMethod_Check(next.ptr())) {
      pending.insert(pending.end(), {borrow(PyMethod_GET_FUNCTION(next.ptr())),
                                     borrow(PyMethod_GET_SELF(next.ptr()))});
      continue;
    }
    const bool is_in_python =
        PyFunction_Check(next.ptr()) || native_base(type_of(next)) == &PyBaseObject_Type;
    const bool has_identity =
        category == Category::Routine ||
        (category == Category::Plain && (compares_by_identity(next) || !is_in_python));
    if (has_identity && state.objects.knows(next))
      depth == Depth::Equal&& is_in_python ? tell_apart(state, next) : identify(state, next);
  }
}

void guard_length(PythonState& state, handle container, bool only_emptiness) {
  Known* known = state.objects.find(container);
  if (known == nullptr || known->is_open) return;
  if (known->copy) container = known->copy;
  if (!known->overwritten.empty() || known->old_length >= 0 || !known->appended.empty()) {
    open_container(state, container);
    return;
  }
  const Py_ssize_t length = length_of(container.ptr());
  if (length == 0) {
    open_container(state, container);  // which costs the same one guard, and only once
  } else if (only_emptiness) {
    state.sources.expect_more(known->source, {Kind::Filled}, "not empty");
  } else {
    state.sources.expect_more(known->source, {Kind::Length, length},
                              "of length " + std::to_string(length));
  }
}

}  // namespace pliant::python
