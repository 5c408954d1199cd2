#include "python/state/reads.h"

#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;

std::string item_name(PythonState& state, int parent, handle key) {
  std::string owner = state.sources.name_of(parent);
  if (!PyUnicode_Check(key.ptr())) return owner + "[" + describe(key) + "]";
  std::string text = py::str(key);
  if (owner.ends_with(".__globals__") || owner == "<dict>") return text;
  for (const std::string_view suffix : {".__dict__", "._modules", "._parameters", "._buffers"}) {
    if (!owner.ends_with(suffix)) continue;
    owner.resize(owner.size() - suffix.size());
    return owner + (std::isdigit(text[0]) != 0 ? "[" + text + "]" : "." + text);
  }
  return owner + "[" + describe(key) + "]";
}

object read_key(PythonState& state, Known& known, Route route, handle key, handle value,
                const std::string& name) {
  if (const handle source = get_item(known.items, key))
    return state.sources[source.cast<int>()].stand_in;
  const int source = add_source(state, {route, known.source, 0, borrow(key)}, value, name);
  known.items[key] = source;
  return state.sources[source].stand_in;
}

}  // namespace

object read_position(PythonState& state, Known& known, Route route, Py_ssize_t index, handle value,
                     const std::string& name) {
  if (!known.positions.contains(index)) {
    const int source = add_source(state, {route, known.source, index}, value, name);
    known.positions[index] = source;
  }
  return state.sources[known.positions[index]].stand_in;
}

object read_item(PythonState& state, handle dict, handle key) {
  Known* known = state.objects.find(dict);
  if (known == nullptr) return borrow(get_item(dict, key));
  if (known->is_open || get_item(known->overwritten, key))
    return borrow(get_item(known->copy, key));
  // A value stays as it was first read. But Python that runs unobserved adds keys, as torch does
  // when an operator is first named, so a key that is missing is looked for again.
  const bool was_read = static_cast<bool>(get_item(known->items, key));
  object stand_in = borrow(state.objects.read_before(*known, key));
  if (!stand_in) {
    const object value = borrow(get_item(state.objects.real(*known), key));
    if (was_read && value) set_item(known->items, key, nullptr);
    if (!was_read || value)
      stand_in =
          read_key(state, *known, Route::Item, key, value, item_name(state, known->source, key));
  }
  if (get_item(known->copy, key).ptr() != stand_in.ptr()) set_item(known->copy, key, stand_in);
  return stand_in;
}

object read_element(PythonState& state, handle list, Py_ssize_t index) {
  Known* known = state.objects.find_copy(list);
  if (known != nullptr && !known->is_open && (index < 0 || known->old_length >= 0))
    open_container(state, list);
  if (index < 0) index += PyList_GET_SIZE(list.ptr());
  const handle value = index >= 0 && index < PyList_GET_SIZE(list.ptr())
                           ? PyList_GET_ITEM(list.ptr(), index)
                           : nullptr;
  if (known == nullptr || known->is_open) return borrow(value);
  object stand_in =
      read_position(state, *known, Route::Element, index, value,
                    state.sources.name_of(known->source) + "[" + std::to_string(index) + "]");
  if (value) check(PyList_SetItem(list.ptr(), index, stand_in.inc_ref().ptr()));
  return stand_in;
}

object read_field(PythonState& state, handle owner, Py_ssize_t offset, const std::string& name,
                  bool is_variable) {
  Known* known = state.objects.find(owner);
  if (known == nullptr) return borrow(field_at(owner, offset));
  Known::Field& field = known->fields[offset];
  if (field.source < 0 && !field.is_written) {
    field.source = add_source(
        state, {Route::Field, known->source, offset}, field_at(state.objects.real(*known), offset),
        is_variable ? name : state.sources.name_of(known->source) + "." + name);
    check(PyCell_Set(field.cell.ptr(), state.sources[field.source].stand_in.ptr()));
  }
  return borrow(PyCell_GET(field.cell.ptr()));
}

object read_cached_result(PythonState& state, handle function, handle key,
                          const std::string& name) {
  const auto step = [&](Source source, handle value) {
    if (!value) throw Refusal("the cache of " + name + " does not keep its result", true);
    return state.sources.add(std::move(source), instance_of(value), value, name, "cached");
  };
  const object entries = borrow(field_at(function, LruCache::entries_offset()));
  const object entry = borrow(get_item(entries, key));
  const Source of_entry{
      Route::Item,
      step({Route::Field, state.objects.source_of(function), LruCache::entries_offset()}, entries),
      0, borrow(key)};
  if (entry && LruCache(function).limit() < 0) return adopt(state, of_entry, entry, name);
  const int link = step(of_entry, entry);
  return adopt(state, {Route::Field, link, LruCache::result_offset()},
               field_at(entry, LruCache::result_offset()), name);
}

object read_attributes(PythonState& state, handle owner) {
  if (const handle real = state.inputs.real_tensor(owner)) {
    owner = real;
    if (!state.objects.knows(real)) state.objects.add(state.inputs.find(real).value());
  }
  object dict = steal(PyObject_GenericGetDict(state.objects.original(owner).ptr(), nullptr));
  Known* known = state.objects.find(owner);
  if (known == nullptr) return dict;
  if (known->attributes < 0)
    known->attributes = add_source(state, {Route::Attributes, known->source}, dict,
                                   state.sources.name_of(known->source) + ".__dict__");
  return state.sources[known->attributes].stand_in;
}

object read_class_attribute(PythonState& state, PyTypeObject* type, handle name) {
  if (!is_mutable(type)) return borrow(lookup(type, name));
  if (is_born_class(type)) {
    const handle own = get_item(own_attributes(type), name);
    return own ? borrow(own) : read_class_attribute(state, type->tp_base, name);
  }
  const int source = pin(state, as_object(type));
  object value = borrow(lookup(type, name));
  // There is nothing inside these to read, so the guard on the class can cover them.
  if (!value || (is_constant(value) && !variable_expression_of(value)) ||
      Py_IS_TYPE(value.ptr(), &PyMethodDescr_Type) ||
      Py_IS_TYPE(value.ptr(), &PyGetSetDescr_Type)) {
    rely_on(state, type, name);
    return value;
  }
  return read_key(state, *state.objects.find(as_object(type)), Route::ClassAttribute, name, value,
                  state.sources.name_of(source) + "." + std::string(py::str(name)));
}

void rely_on(PythonState& state, PyTypeObject* type, handle name) {
  while (is_born_class(type)) type = type->tp_base;
  if (!is_mutable(type)) return;
  pin(state, as_object(type));
  state.sources.snapshot_of(type)->rely_on(name);
}

object read_context(PythonState& state, handle variable, bool has_default) {
  Known* known = state.objects.find(variable);
  if (known == nullptr) throw Refusal("it makes a context variable");
  object value = value_in_context(variable);
  if (known->context_sets > 0) return value;
  // The guard cannot tell a variable that is unset from one that is set to its own default.
  if (has_default && value && variable.attr("get")(variable).is(variable))
    throw Refusal("it reads a context variable that has two defaults");
  return read_position(state, *known, Route::Context, 0, value,
                       state.sources.name_of(known->source) + ".get()");
}

object read_query(PythonState& state, handle function, const py::tuple& arguments, handle subject) {
  Known* known = subject ? state.objects.find(subject) : nullptr;
  if (known != nullptr && known->attributes >= 0) return state.sources[known->attributes].stand_in;
  const object question = py::make_tuple(function, arguments);
  if (const handle asked = known == nullptr ? get_item(state.sources.queries, question) : handle())
    return state.sources[asked.cast<int>()].stand_in;
  const object answer = known != nullptr ? function(subject, *arguments) : function(*arguments);
  const int source = add_source(
      state, {Route::Query, known != nullptr ? known->source : -1, 0, borrow(function), arguments},
      answer,
      known != nullptr
          ? state.sources.name_of(known->source) + (arguments.empty() ? "()" : ".__dict__")
          : std::string(py::str(function.attr("__name__"))) + "()");
  if (known != nullptr) {
    known->attributes = source;
  } else {
    state.sources.queries[question] = source;
  }
  return state.sources[source].stand_in;
}

object read_of_real_tensor(PythonState& state, handle traced, handle function,
                           const std::string& suffix) {
  const int source = state.inputs.source_of(traced);
  if (state.inputs.sources().is_remade(source))
    throw Refusal("it reads " + state.sources.name_of(source) + suffix +
                  ", which is part of a jagged tensor");
  return adopt(state, {Route::Query, source, 0, borrow(function), py::tuple()},
               for_real([&] { return function(state.sources[source].value); }),
               state.sources.name_of(source) + suffix);
}

const std::vector<object>& read_function(PythonState& state, handle function) {
  pin(state, function);
  std::optional<std::vector<object>>& swapped = state.objects.find(function)->defaults;
  if (swapped) return *swapped;
  swapped.emplace();
  const auto part = [&](size_t offset, const char* name) {
    return read_field(state, function, static_cast<Py_ssize_t>(offset), name);
  };
  const auto compare = [&](const std::vector<object>& real, const std::vector<object>& seen) {
    for (size_t i = 0; i < std::min(real.size(), seen.size()); ++i) {
      if (!real[i].is(seen[i])) swapped->insert(swapped->end(), {real[i], seen[i]});
    }
  };
  part(offsetof(PyFunctionObject, func_code), "__code__");
  part(offsetof(PyFunctionObject, func_globals), "__globals__");
  part(offsetof(PyFunctionObject, func_closure), "__closure__");
  if (const object defaults = part(offsetof(PyFunctionObject, func_defaults), "__defaults__");
      defaults && state.sources.source_behind(defaults) >= 0)
    compare(keys_of(state.sources[state.sources.source_behind(defaults)].value), keys_of(defaults));
  if (const object keywords = part(offsetof(PyFunctionObject, func_kwdefaults), "__kwdefaults__")) {
    open_container(state, keywords);
    compare(state.objects.find(keywords)->real_contents, contents_of(keywords));
  }
  return *swapped;
}

}  // namespace pliant::python
