// The part of Outside that follows reads.
#include "python/state/state.h"

#include "python/state/gradients.h"
#include "python/state/texts.h"
#include "python/subclasses/jagged.h"
#include "python/values/numbers.h"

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

}  // namespace

// The copies may refer to each other, and would keep the real objects until the next collection.
Outside::~Outside() {  // NOLINT(bugprone-exception-escape): it only drops references
  for (const auto& [copy, original] : originals_) native_base(Py_TYPE(copy))->tp_clear(copy);
}

handle Outside::original(handle value) const {
  const auto it = originals_.find(value.ptr());
  return it != originals_.end() ? it->second : value;
}

Outside::Known* Outside::find(handle value) {
  const auto it = known_.find(original(value).ptr());
  return it != known_.end() ? &it->second : nullptr;
}

Outside::Known* Outside::find_copy(handle container) {
  Known* known = find(container);
  if (known != nullptr && known->copy && !container.is(known->copy))
    throw Refusal("it comes by " + name_of(known->source) + " on a route that cannot be followed");
  return known;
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
  if (known == nullptr) return borrow(get_item(dict, key));
  if (known->is_open || get_item(known->overwritten, key))
    return borrow(get_item(known->copy, key));
  // A value stays as it was first read. But Python that runs unobserved adds keys, as torch does
  // when an operator is first named, so a key that is missing is looked for again.
  const bool was_read = static_cast<bool>(get_item(known->items, key));
  object stand_in = borrow(read_before(*known, key));
  if (!stand_in) {
    const object value = borrow(get_item(real(*known), key));
    if (was_read && value) set_item(known->items, key, nullptr);
    if (!was_read || value)
      stand_in = read_key(*known, Route::Item, key, value, item_name(known->source, key));
  }
  if (get_item(known->copy, key).ptr() != stand_in.ptr()) set_item(known->copy, key, stand_in);
  return stand_in;
}

handle Outside::read_before(const Known& known, handle key) const {
  const handle source = get_item(known.items, key);
  return source ? handle(places_[source.cast<int>()].stand_in) : handle();
}

object Outside::element(handle list, Py_ssize_t index) {
  Known* known = find_copy(list);
  if (known != nullptr && !known->is_open && (index < 0 || known->old_length >= 0)) open(list);
  if (index < 0) index += PyList_GET_SIZE(list.ptr());
  const handle value = index >= 0 && index < PyList_GET_SIZE(list.ptr())
                           ? PyList_GET_ITEM(list.ptr(), index)
                           : nullptr;
  if (known == nullptr || known->is_open) return borrow(value);
  object stand_in = read_position(*known, Route::Element, index, value,
                                  name_of(known->source) + "[" + std::to_string(index) + "]");
  if (value) check(PyList_SetItem(list.ptr(), index, stand_in.inc_ref().ptr()));
  return stand_in;
}

object Outside::field(handle owner, Py_ssize_t offset, const std::string& name, bool is_variable) {
  Known* known = find(owner);
  if (known == nullptr) return borrow(field_at(owner, offset));
  Field& field = known->fields[offset];
  if (field.source < 0 && !field.is_written) {
    field.source = follow({Route::Field, known->source, offset}, field_at(real(*known), offset),
                          is_variable ? name : name_of(known->source) + "." + name);
    check(PyCell_Set(field.cell.ptr(), places_[field.source].stand_in.ptr()));
  }
  return borrow(PyCell_GET(field.cell.ptr()));
}

object Outside::cell_for(handle cell) {
  Known* known = find(cell);
  if (known == nullptr) return borrow(cell);
  const object& own = known->fields[offsetof(PyCellObject, ob_ref)].cell;
  originals_[own.ptr()] = real(*known).ptr();
  return own;
}

object Outside::cached_result(handle function, handle key, const std::string& name) {
  const auto step = [&](Source source, handle value) {
    if (!value) throw Refusal("the cache of " + name + " does not keep its result", true);
    return record(std::move(source), instance_of(value), value, name, "cached");
  };
  const object entries = borrow(field_at(function, LruCache::entries_offset()));
  const object entry = borrow(get_item(entries, key));
  const Source of_entry{
      Route::Item, step({Route::Field, source_of(function), LruCache::entries_offset()}, entries),
      0, borrow(key)};
  if (entry && LruCache(function).limit() < 0) return adopt(of_entry, entry, name);
  const int link = step(of_entry, entry);
  return adopt({Route::Field, link, LruCache::result_offset()},
               field_at(entry, LruCache::result_offset()), name);
}

object Outside::attributes(handle owner) {
  if (const handle real = real_tensor(owner)) {
    owner = real;
    if (!knows(real))
      known_.emplace(real.ptr(), Known{*std::ranges::find_if(tensor_sources, [&](int i) {
                       return places_[i].value.is(real);
                     })});
  }
  object dict = steal(PyObject_GenericGetDict(original(owner).ptr(), nullptr));
  Known* known = find(owner);
  if (known == nullptr) return dict;
  if (known->attributes < 0)
    known->attributes =
        follow({Route::Attributes, known->source}, dict, name_of(known->source) + ".__dict__");
  return places_[known->attributes].stand_in;
}

object Outside::class_attribute(PyTypeObject* type, handle name) {
  if (!is_mutable(type)) return borrow(lookup(type, name));
  const int source = pin(as_object(type));
  object value = borrow(lookup(type, name));
  // There is nothing inside these to read, so the guard on the class can cover them.
  if (!value || (is_constant(value) && !variable_expression_of(value)) ||
      Py_IS_TYPE(value.ptr(), &PyMethodDescr_Type) ||
      Py_IS_TYPE(value.ptr(), &PyGetSetDescr_Type)) {
    rely_on(type, name);
    return value;
  }
  return read_key(*find(as_object(type)), Route::ClassAttribute, name, value,
                  name_of(source) + "." + std::string(py::str(name)));
}

object Outside::context_value(handle variable, bool has_default) {
  Known* known = find(variable);
  if (known == nullptr) throw Refusal("it makes a context variable");
  object value = value_in_context(variable);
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

const std::vector<object>& Outside::enter(handle function) {
  pin(function);
  std::optional<std::vector<object>>& swapped = find(function)->defaults;
  if (swapped) return *swapped;
  swapped.emplace();
  const auto part = [&](size_t offset, const char* name) {
    return field(function, static_cast<Py_ssize_t>(offset), name);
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
      defaults && source_behind(defaults) >= 0)
    compare(keys_of(places_[source_behind(defaults)].value), keys_of(defaults));
  if (const object keywords = part(offsetof(PyFunctionObject, func_kwdefaults), "__kwdefaults__")) {
    open(keywords);
    compare(find(keywords)->real_contents, contents_of(keywords));
  }
  return *swapped;
}

void Outside::open_list(Known& known) {
  const handle list = known.copy;
  const Py_ssize_t length = known.old_length >= 0 ? known.old_length : PyList_GET_SIZE(list.ptr());
  expect_more(known.source, {Kind::Length, length}, "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < length; ++i) {
    const object& stand_in = known.unwritten_contents.emplace_back(
        read_position(known, Route::Element, i, PyList_GET_ITEM(list.ptr(), i),
                      name_of(known.source) + "[" + std::to_string(i) + "]"));
    check(PyList_SetItem(list.ptr(), i, stand_in.inc_ref().ptr()));
  }
}

void Outside::open_keys(Known& known, handle container) {
  std::vector<object> keys = keys_of(container);
  std::erase_if(keys, [&](const object& key) {
    return get_item(known.overwritten, key).ptr() == Py_False;  // added in this call
  });
  const object expected = tuple_of(&PyTuple_Type, keys);
  expect_more(known.source, {Kind::Keys, 0, expected},
              keys.empty() ? "empty" : "keyed by " + describe(expected));
  for (const object& key : keys) {
    if (!is_constant(key) && !places_[pin(key)].stand_in.is(key))
      throw Refusal(name_of(known.source) + " is keyed by tensors");
    if (!is_constant(key) && knows(key)) identify(key);
    known.unwritten_contents.push_back(key);
    if (!PyDict_Check(container.ptr())) continue;
    item(container, key);
    known.unwritten_contents.push_back(borrow(read_before(known, key)));
  }
}

/// Keys that are tensors get stand-ins too, and no guard keeps a tensor or a module alive as a key.
void Outside::open_by_position(Known& known) {
  std::vector<object> contents = known.real_contents;
  const Py_ssize_t stride = PyDict_Check(known.copy.ptr()) ? 2 : 1;
  const Py_ssize_t length = std::ssize(contents) / stride;
  expect_more(known.source, {Kind::Length, length}, "of length " + std::to_string(length));
  for (Py_ssize_t i = 0; i < std::ssize(contents); ++i) {
    const bool is_key = i % stride == 0;
    if (is_key && is_tensor(contents[i]) && recorder_.assumptions().distinct_inputs)
      throw capture::Retry(&capture::Assumptions::distinct_inputs);
    const std::string name =
        c10::str(name_of(known.source), is_key ? ".keys()[" : ".values()[", i / stride, "]");
    contents[i] = adopt({Route::Entry, known.source, i}, contents[i], name);
    if (is_key) expose(contents[i], Depth::Equal);
  }
  overwrite(known.copy, contents);
  known.unwritten_contents = std::move(contents);
}

void Outside::open(handle container) {
  Known* known = find_copy(container);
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
  known->real_contents = contents_of(real(*known));
  if (PyList_Check(container.ptr())) {
    open_list(*known);
  } else if (known->overwritten.empty() && has_objects_as_keys(container)) {
    open_by_position(*known);
  } else {
    open_keys(*known, container);
  }
  known->is_open = true;
  if (PyDict_Check(container.ptr())) known->version = dict_version(container.ptr());
  if (!known->is_written) changed_.push_back(known);
}

/// The interpreter finds an object's special methods unobserved, and runs them unless they are
/// Python functions.
void Outside::check_operators(handle value) {
  PyTypeObject* type = type_of(value);
  if (!is_mutable(type) || is_text(value)) return;
  const int64_t tag = assign_tag(type);
  if (tag != kNoTag && checked_classes_.contains(tag)) return;
  for (const handle name : operator_names()) {
    const handle method = lookup(type, name);
    if (is_foreign_method(method))
      throw Refusal(c10::str("the ", std::string(py::str(name)), " of ", describe(value),
                             " cannot be followed"));
    if (method && categorize(method) == Category::Plain) class_attribute(type, name);
  }
  checked_classes_.insert(tag);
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
    if (is_container(category) || category == Category::Tuple || category == Category::Plain)
      check_operators(next);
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
    if (depth == Depth::Data) continue;
    if (category == Category::Tensor) guard_distinct(next);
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
    if (has_identity && knows(next))
      depth == Depth::Equal&& is_in_python ? tell_apart(next) : identify(next);
  }
}

void Outside::guard_length(handle container, bool only_emptiness) {
  Known* known = find(container);
  if (known == nullptr || known->is_open) return;
  if (known->copy) container = known->copy;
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

bool Outside::catch_up() {
  for (auto& [raw, known] : known_) {
    const auto is_stale = [&](int source, handle now) {
      return places_[source].value.ptr() != now.ptr();
    };
    for (auto& [offset, field] : known.fields) {
      if (field.source >= 0 && is_stale(field.source, field_at(raw, offset))) field.source = -1;
    }
    if (known.is_open && !identical(contents_of(raw), known.real_contents)) return false;
    if (!known.copy || known.is_open) continue;
    const uint64_t version = PyDict_Check(raw) ? dict_version(raw) : known.version + 1;
    if (std::exchange(known.version, version) == version) continue;
    refill(known.copy, raw);
    known.overwritten.clear();
    known.old_length = -1;
    for (const object& key : keys_of(known.items)) {
      if (is_stale(get_item(known.items, key).cast<int>(), get_item(raw, key)))
        set_item(known.items, key, nullptr);
    }
    std::erase_if(known.positions, [&, list = raw](const auto& position) {
      const auto [index, source] = position;
      return is_stale(source, index < Py_SIZE(list) ? PyList_GET_ITEM(list, index) : nullptr);
    });
  }
  return true;
}

}  // namespace pliant::python
