// The part of Outside that follows reads and writes.
#include "python/outside.h"

#include "python/gradients.h"
#include "python/jagged.h"
#include "python/numbers.h"
#include "python/texts.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

object context_now(handle variable) {
  PyObject* value = nullptr;
  check(PyContextVar_Get(variable.ptr(), nullptr, &value));
  return py::reinterpret_steal<object>(value);
}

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

}  // namespace

Outside::Known* Outside::find(handle value) {
  const auto it = known_.find(value.ptr());
  return it != known_.end() ? &it->second : nullptr;
}

std::string Outside::item_name(int parent, handle key) const {
  std::string owner = name_of(parent);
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

object Outside::read_key(Known& known, Route route, handle key, handle value,
                         const std::string& name) {
  if (const handle source = get_item(known.items, key)) return places_[source.cast<int>()].stand_in;
  const int source = follow({route, known.source, 0, borrow(key)}, value, name);
  known.items[key] = source;
  return places_[source].stand_in;
}

object Outside::read_position(Known& known, Route route, Py_ssize_t index, handle value,
                              const std::string& name) {
  if (!known.positions.contains(index)) {
    const int source = follow({route, known.source, index}, value, name);
    known.positions[index] = source;
  }
  return places_[known.positions[index]].stand_in;
}

object Outside::item(handle dict, handle key) {
  Known* known = find(dict);
  const handle value = get_item(dict, key);
  if (known == nullptr || known->is_open || get_item(known->overwritten, key)) return borrow(value);
  return read_key(*known, Route::Item, key, value,
                  get_item(known->items, key) ? "" : item_name(known->source, key));
}

object Outside::element(handle list, Py_ssize_t index) {
  Known* known = find(list);
  if (known != nullptr && (index < 0 || known->old_length >= 0)) open(list);
  if (index < 0) index += PyList_GET_SIZE(list.ptr());
  const handle value = index >= 0 && index < PyList_GET_SIZE(list.ptr())
                           ? PyList_GET_ITEM(list.ptr(), index)
                           : nullptr;
  if (known == nullptr || known->is_open) return borrow(value);
  return read_position(*known, Route::Element, index, value,
                       name_of(known->source) + "[" + std::to_string(index) + "]");
}

object Outside::field(handle owner, Py_ssize_t offset, const std::string& name, bool is_variable) {
  Known* known = find(owner);
  if (known == nullptr || known->old_fields.contains(offset))
    return borrow(field_at(owner, offset));
  // Fields count downwards, to keep clear of a list's elements.
  if (!known->positions.contains(-offset)) {
    const int source = follow({Route::Field, known->source, offset}, field_at(owner, offset),
                              is_variable ? name : name_of(known->source) + "." + name);
    known->positions[-offset] = source;
  }
  return places_[known->positions[-offset]].stand_in;
}

object Outside::attributes(handle owner) {
  if (const handle real = real_tensor(owner)) {
    owner = real;
    if (!knows(real))
      known_.emplace(real.ptr(), Known{*std::ranges::find_if(tensor_sources, [&](int i) {
                       return places_[i].value.is(real);
                     })});
  }
  object dict = steal(PyObject_GenericGetDict(owner.ptr(), nullptr));
  Known* known = find(owner);
  if (known != nullptr && known->attributes < 0)
    known->attributes =
        follow({Route::Attributes, known->source}, dict, name_of(known->source) + ".__dict__");
  return dict;
}

object Outside::class_attribute(PyTypeObject* type, handle name) {
  const handle value = lookup(type, name);
  if (PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) return borrow(value);
  const int source = pin(as_object(type));
  // The class's tag covers these already, and there is nothing inside them to read.
  if (!value || (is_constant(value) && !expression_of(value)) ||
      Py_IS_TYPE(value.ptr(), &PyMethodDescr_Type) ||
      Py_IS_TYPE(value.ptr(), &PyGetSetDescr_Type)) {
    return borrow(value);
  }
  return read_key(*find(as_object(type)), Route::ClassAttribute, name, value,
                  name_of(source) + "." + std::string(py::str(name)));
}

object Outside::context_value(handle variable, bool has_default) {
  Known* known = find(variable);
  if (known == nullptr) throw Refusal("it makes a context variable");
  object value = context_now(variable);
  if (known->context_sets > 0) return value;
  // The guard cannot tell a variable that is unset from one that is set to its own default.
  if (has_default && value && variable.attr("get")(variable).is(variable))
    throw Refusal("it reads a context variable that has two defaults");
  return read_position(*known, Route::Context, 0, value, name_of(known->source) + ".get()");
}

object Outside::query(handle function, const py::tuple& arguments, handle subject) {
  Known* known = subject ? find(subject) : nullptr;
  if (known != nullptr && known->attributes >= 0) return places_[known->attributes].stand_in;
  const object question = py::make_tuple(function, arguments);
  if (const handle asked = known == nullptr ? get_item(queries_, question) : handle())
    return places_[asked.cast<int>()].stand_in;
  const object answer = known != nullptr ? function(subject, *arguments) : function(*arguments);
  const int source = follow(
      {Route::Query, known != nullptr ? known->source : -1, 0, borrow(function), arguments}, answer,
      known != nullptr ? name_of(known->source) + (arguments.empty() ? "()" : ".__dict__")
                       : std::string(py::str(function.attr("__name__"))) + "()");
  if (known != nullptr) {
    known->attributes = source;
  } else {
    queries_[question] = source;
  }
  return places_[source].stand_in;
}

object Outside::ask(handle traced, handle function, const std::string& suffix) {
  const int source = traced_sources_.at(traced.ptr());
  if (std::ranges::count(nested_sources, source, &std::pair<int, int>::second) > 0)
    throw Refusal("it reads " + name_of(source) + suffix + ", which is part of a jagged tensor");
  return adopt({Route::Query, source, 0, borrow(function), py::tuple()},
               function(places_[source].value), name_of(source) + suffix);
}

void Outside::follow_gradient(handle traced) {
  if (!has_gradient_.insert(traced.ptr()).second) return;
  if (!history_of(*this, traced).is_leaf)
    throw Refusal("it uses `.grad` of an input that is no leaf");
  const object gradient = ask(traced, gradient_query(), ".grad");
  const at::Tensor& tensor = THPVariable_Unpack(traced.ptr());
  if (!gradient.is_none()) tensor.mutable_grad() = THPVariable_Unpack(gradient.ptr());
  gradients_.emplace_back(borrow(traced), tensor.grad());
  guard_distinct(traced);
}

void Outside::enter(handle function) {
  pin(function);
  if (std::exchange(find(function)->entered, true)) return;
  const auto part = [&](size_t offset, const char* name) {
    return field(function, static_cast<Py_ssize_t>(offset), name);
  };
  part(offsetof(PyFunctionObject, func_code), "__code__");
  part(offsetof(PyFunctionObject, func_globals), "__globals__");
  part(offsetof(PyFunctionObject, func_closure), "__closure__");
  const object defaults = part(offsetof(PyFunctionObject, func_defaults), "__defaults__");
  const object keywords = part(offsetof(PyFunctionObject, func_kwdefaults), "__kwdefaults__");
  if (keywords) open(keywords);
  if (!defaults.is(handle(PyFunction_GET_DEFAULTS(function.ptr()))) ||
      (keywords && !identical(find(keywords)->real_contents, find(keywords)->swapped_contents))) {
    throw Refusal(name_of(source_of(function)) + " has a tensor as a default argument");
  }
}

void Outside::open_keys(Known& known, handle container) {
  std::vector<object> keys = keys_of(container);
  std::erase_if(keys, [&](const object& key) {
    const handle old = get_item(known.overwritten, key);
    return old && py::len(old) == 0;  // added in this call
  });
  const object expected = tuple_of(&PyTuple_Type, keys);
  expect_more(known.source, {Kind::Keys, 0, expected},
              keys.empty() ? "empty" : "keyed by " + describe(expected));
  for (const object& key : keys) {
    if (!is_constant(key) && !places_[pin(key)].stand_in.is(key))
      throw Refusal(name_of(known.source) + " is keyed by tensors");
    if (!is_constant(key) && knows(key)) identify(key);
  }
}

/// Keys that are tensors get stand-ins too, and no guard keeps a tensor or a module alive as a key.
std::vector<object> Outside::open_by_position(Known& known, handle container) {
  std::vector<object> contents = contents_of(container);
  const Py_ssize_t stride = PyDict_Check(container.ptr()) ? 2 : 1;
  const Py_ssize_t length = std::ssize(contents) / stride;
  expect_more(known.source, {Kind::Length, length}, "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < std::ssize(contents); ++i) {
    const bool is_key = i % stride == 0;
    if (is_key && is_tensor(contents[i]) && !recorder_.caution().tie_inputs)
      throw capture::Retry(&capture::Caution::tie_inputs);
    const std::string name =
        c10::str(name_of(known.source), is_key ? ".keys()[" : ".values()[", i / stride, "]");
    contents[i] = adopt({Route::Entry, known.source, i}, contents[i], name);
    if (is_key) expose(contents[i], Depth::All);
  }
  return contents;
}

void Outside::open(handle container) {
  Known* known = find(container);
  if (known == nullptr || known->is_open) return;
  const std::vector<object> real = contents_of(container);
  std::vector<object> swapped = real;
  if (PyList_Check(container.ptr())) {
    const Py_ssize_t length = known->old_length >= 0 ? known->old_length : std::ssize(real);
    expect_more(known->source, {Kind::Length, length}, "of length " + std::to_string(length));
    for (Py_ssize_t i = 0; i < length; ++i)
      swapped[i] = read_position(*known, Route::Element, i, real[i],
                                 name_of(known->source) + "[" + std::to_string(i) + "]");
  } else if (known->overwritten.empty() && has_objects_as_keys(container)) {
    swapped = open_by_position(*known, container);
  } else {
    open_keys(*known, container);
    for (size_t i = 0; PyDict_Check(container.ptr()) && i < real.size(); i += 2)
      swapped[i + 1] = item(container, real[i]);
  }
  known->is_open = true;
  known->real_contents = real;
  known->swapped_contents = swapped;
  changed_.push_back(container.ptr());
  const Untraced untraced;  // a tensor hashes itself in Python
  overwrite(container, swapped);
}

void Outside::expose(handle value, Depth depth) {
  std::unordered_set<PyObject*> seen;
  std::vector<object> pending = {borrow(value)};
  while (!pending.empty()) {
    const object next = std::move(pending.back());
    pending.pop_back();
    const Category category = categorize(next);
    fix_text(next);
    if (category == Category::Constant || !seen.insert(next.ptr()).second) continue;
    const auto refuse = [&] {
      return Refusal((knows(next) ? name_of(source_of(next)) + ", which is " : "") +
                     describe(next) + (knows(next) ? "," : "") +
                     " is used in a way that cannot be followed");
    };
    if (category == Category::Opaque && knows(next)) throw refuse();
    if (is_container(category)) open(next);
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
    if (depth == Depth::Data && category == Category::Plain && !is_value && !is_layer_object(next))
      throw refuse();
    if (depth == Depth::All && category == Category::Tensor) guard_distinct(next);
    const bool has_identity =
        category == Category::Routine ||
        (category == Category::Plain &&
         (compares_by_identity(next) || native_base(type_of(next)) != &PyBaseObject_Type));
    if (depth == Depth::All && has_identity && knows(next)) identify(next);
  }
}

void Outside::guard_length(handle container, bool only_emptiness) {
  Known* known = find(container);
  if (known == nullptr || known->is_open) return;
  if (!known->overwritten.empty() || known->old_length >= 0) {
    open(container);
    return;
  }
  const Py_ssize_t length = length_of(container.ptr());
  if (length == 0) {
    open(container);  // which costs the same one guard, and only once
  } else if (only_emptiness) {
    expect_more(known->source, {Kind::Filled}, "not empty");
  } else {
    expect_more(known->source, {Kind::Length, length}, "of length " + std::to_string(length));
  }
}

void Outside::guard_entries(handle owner, Py_ssize_t offset) {
  const object dict = field(owner, offset, "cache");
  Known& known = *find(dict);
  for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(dict)) {
    if (get_item(known.items, key)) continue;
    known.items[key] =
        record({Route::Item, known.source, 0, borrow(key)}, {Kind::Identical, 0, borrow(value)},
               value, name_of(known.source), "unchanged");
  }
}

void Outside::write_item(handle dict, handle key) {
  Known* known = find(dict);
  if (known == nullptr || known->is_open || get_item(known->overwritten, key)) return;
  const handle old = get_item(dict, key);
  known->overwritten[key] = old ? py::tuple(py::make_tuple(old)) : py::tuple();
  changed_.push_back(dict.ptr());
}

void Outside::write_field(handle owner, Py_ssize_t offset) {
  Known* known = find(owner);
  if (known != nullptr &&
      known->old_fields.try_emplace(offset, borrow(field_at(owner, offset))).second)
    changed_.push_back(owner.ptr());
}

void Outside::append(handle list) {
  Known* known = find(list);
  if (known == nullptr || known->is_open || known->old_length >= 0) return;
  known->old_length = PyList_GET_SIZE(list.ptr());
  changed_.push_back(list.ptr());
}

void Outside::write_context(handle variable, bool resets) {
  Known* known = find(variable);
  if (known == nullptr) throw Refusal("it makes a context variable");
  known->context_sets += resets ? -1 : 1;
  changed_.push_back(variable.ptr());
  guard_distinct(variable);
}

void Outside::defer(handle function, const py::tuple& arguments) {
  deferred_.push_back({Effect::Kind::Call, borrow(function), keys_of(arguments)});
}

std::vector<Outside::Effect> Outside::effects() {
  std::vector<Effect> list;
  std::unordered_set<PyObject*> seen;
  for (PyObject* raw : std::vector(changed_)) {
    if (!seen.insert(raw).second) continue;
    const object target = borrow(raw);
    Known& known = *find(target);
    const size_t before = list.size();
    if (known.context_sets > 0)
      list.push_back({Effect::Kind::Context, target, {context_now(target)}});
    for (const auto& [offset, old] : known.old_fields) {
      list.push_back({Effect::Kind::Field, target,
                      field_at(target, offset) != nullptr
                          ? std::vector{borrow(field_at(target, offset))}
                          : std::vector<object>(),
                      offset});
    }
    if (known.is_open && !identical(contents_of(target), known.swapped_contents)) {
      list.push_back({Effect::Kind::Replace, target, contents_of(target)});
    } else if (known.old_length >= 0) {
      const std::vector<object> all = contents_of(target);
      list.push_back({Effect::Kind::Extend, target, {all.begin() + known.old_length, all.end()}});
    } else if (!known.overwritten.empty()) {
      Effect effect{Effect::Kind::Extend, target};
      for (const auto& [key, old] : known.overwritten) {
        if (const handle value = get_item(target, key))
          effect.contents.insert(effect.contents.end(), {borrow(key), borrow(value)});
      }
      list.push_back(std::move(effect));
    }
    if (list.size() > before) guard_distinct(target);
  }
  for (const auto& [traced, before] : gradients_) {
    const at::Tensor& after = THPVariable_Unpack(traced.ptr()).grad();
    if (after.is_same(before)) continue;
    pin(gradient_setter());
    list.push_back(
        {Effect::Kind::Call, borrow(gradient_setter()), {traced, steal(THPVariable_Wrap(after))}});
  }
  std::ranges::copy(deferred_, std::back_inserter(list));
  return list;
}

bool Outside::suspend() {
  const auto is_written = [&](PyObject* raw) {
    const Known& known = *find(raw);
    return !known.overwritten.empty() || !known.old_fields.empty() || known.old_length >= 0 ||
           (known.is_open && !identical(contents_of(raw), known.swapped_contents));
  };
  if (std::ranges::any_of(changed_, is_written)) return false;
  for (PyObject* raw : changed_) {
    if (find(raw)->is_open) overwrite(raw, find(raw)->real_contents);
  }
  return true;
}

bool Outside::resume() {
  std::vector<PyObject*> opened = changed_;
  std::erase_if(opened, [&](PyObject* raw) { return !find(raw)->is_open; });
  if (!std::ranges::all_of(opened, [&](PyObject* raw) {
        return identical(contents_of(raw), find(raw)->real_contents);
      })) {
    changed_.clear();  // what is there now is real, and must stay
    return false;
  }
  for (PyObject* raw : opened) overwrite(raw, find(raw)->swapped_contents);
  return true;
}

// Context variables need nothing, since the call ran in a copy of the context.
void Outside::restore() {
  std::unordered_set<PyObject*> seen;
  for (PyObject* raw : std::exchange(changed_, {})) {
    const Known& known = *find(raw);
    if (!seen.insert(raw).second) continue;
    if (known.is_open) overwrite(raw, known.real_contents);
    if (known.old_length >= 0)
      check(PyList_SetSlice(raw, known.old_length, PY_SSIZE_T_MAX, nullptr));
    for (const auto& [key, old] : known.overwritten) {
      if (py::len(old) > 0 || get_item(raw, key))
        set_item(raw, key, py::len(old) > 0 ? PyTuple_GET_ITEM(old.ptr(), 0) : nullptr);
    }
    for (const auto& [offset, old] : known.old_fields)
      Py_XDECREF(std::exchange(field_at(raw, offset), old.inc_ref().ptr()));
  }
}

}  // namespace pliant::python
