#include "python/guards/guards.h"

#include <c10/util/flat_hash_map.h>

namespace pliant::python {
namespace {

using Route = Source::Route;
using Kind = Expectation::Kind;

bool has_keys(PyObject* container, PyObject* keys) {
  if (length_of(container) != PyTuple_GET_SIZE(keys)) return false;
  return std::ranges::equal(keys_of(container),
                            std::span(PySequence_Fast_ITEMS(keys), PyTuple_GET_SIZE(keys)),
                            same_constant, address);
}

bool fits_64_bits(PyObject* value) {
  int overflow = 0;
  PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0;
}

}  // namespace

std::string Invocation::name_of(size_t i, const std::vector<std::string>& names) const {
  if (i >= positional) return py::str(PyTuple_GET_ITEM(keywords, i - positional));
  return i < names.size() ? names[i] : "args[" + std::to_string(i - names.size()) + "]";
}

int Guards::add(Source source, Expectation expectation, Label label) {
  if (expectation.kind != Kind::Occurrences) first_occurrences_ = guards_.size() + 1;
  guards_.push_back({std::move(source), std::move(expectation)});
  labels_.push_back(std::move(label));
  return static_cast<int>(guards_.size() - 1);
}

inline PyObject* Guards::fetch(const Guard& guard, const Invocation& call, const Values& values,
                               Walks& walk) {
  const Source& source = guard.source;
  PyObject* const parent = source.parent >= 0 ? values[source.parent] : nullptr;
  switch (source.route) {
    case Route::Function: return call.function;
    case Route::Argument: return call.arguments[source.index];
    case Route::Pinned: return source.key.ptr();
    case Route::WeaklyPinned: return referent_of(source.key);
    case Route::Itself: return parent;
    case Route::Item:
      if (dict_version(parent) != guard.version) {
        guard.item = get_item(parent, source.key).ptr();
        guard.version = dict_version(parent);
      }
      return guard.item;
    case Route::Element:
      return source.index < Py_SIZE(parent) ? PySequence_Fast_ITEMS(parent)[source.index] : nullptr;
    case Route::Entry:
      if (!PyDict_Check(parent)) return walk.entry(parent, source.index);
      if (dict_version(parent) != guard.version) {
        guard.item = walk.entry(parent, source.index);
        guard.version = dict_version(parent);
      }
      return guard.item;
    case Route::Attributes:
      if (PyObject* dict = existing_dict(parent)) return dict;
      return steal(PyObject_GenericGetDict(parent, nullptr)).ptr();  // the parent keeps it
    case Route::ClassAttribute: return lookup(as_type(parent), source.key).ptr();
    case Route::Field: return field_at(parent, source.index);
    case Route::Context: {
      PyObject* value = nullptr;
      python::check(PyContextVar_Get(parent, nullptr, &value));
      Py_XDECREF(value);  // the context keeps it
      return value;
    }
    case Route::Query: {
      const object answer = parent != nullptr ? source.key(handle(parent), *source.arguments)
                                              : source.key(*source.arguments);
      if (answer.ref_count() == 1) guard.answer = answer;
      return answer.ptr();
    }
  }
  return nullptr;
}

inline bool Guards::is_of_class(const Guard& guard, PyTypeObject* type) {
  Expectation& expectation = guard.expectation;
  if (current_tag(type) == expectation.number) [[likely]]
    return true;
  if (!expectation.snapshot || !expectation.snapshot->matches(type)) return false;
  expectation.number = assign_tag(type);
  return true;
}

inline bool Guards::holds(const Guard& guard, PyObject* value, const Values& values) {
  const auto& [kind, number, expected, snapshot] = guard.expectation;
  if (value == nullptr) return kind == Kind::Absent;
  switch (kind) {
    case Kind::Absent: return false;
    case Kind::Constant: return value == expected.ptr() || same_constant(value, expected.ptr());
    case Kind::Identical: return value == expected.ptr();
    case Kind::Same: return value == values[number];
    case Kind::Other: return value != values[number];
    case Kind::Instance: return is_of_class(guard, Py_TYPE(value));
    case Kind::Exactly: return Py_TYPE(value) == as_type(expected);
    case Kind::Class: return PyType_Check(value) && is_of_class(guard, as_type(value));
    case Kind::Tensor: return passes_for_tensor(value);
    case Kind::Int: return PyLong_CheckExact(value) && fits_64_bits(value);
    case Kind::Float: return PyFloat_CheckExact(value);
    case Kind::Length: return length_of(value) == number;
    case Kind::Filled: return length_of(value) > 0;
    case Kind::Keys:
      // An OrderedDict can change its order and keep its version.
      if (!PyDict_CheckExact(value)) return has_keys(value, expected.ptr());
      if (dict_version(value) != guard.version && !has_keys(value, expected.ptr())) return false;
      guard.version = dict_version(value);
      return true;
    case Kind::Occurrences: return true;  // they are counted together
  }
  return false;
}

int Guards::check_occurrences(Values& values) const {
  constexpr size_t kFew = 8;  // for which a search each is faster than a table
  const std::span<PyObject* const> read(values.data(), first_occurrences_);
  ska::flat_hash_map<PyObject*, int64_t> counts;
  for (size_t i = read.size(); i < guards_.size(); ++i) {
    values[i] = values[guards_[i].source.parent];
    if (guards_.size() - read.size() > kFew) counts[values[i]] = 0;
  }
  for (size_t i = 0; !counts.empty() && i < read.size(); ++i) {
    if (const auto it = counts.find(read[i]); it != counts.end()) ++it->second;
  }
  for (size_t i = read.size(); i < guards_.size(); ++i) {
    const int64_t count = counts.empty() ? std::ranges::count(read, values[i]) : counts[values[i]];
    if (count != guards_[i].expectation.number) return static_cast<int>(i);
  }
  return -1;
}

int Guards::check(const Invocation& call, Values& values) const {
  Walks walks;
  values.resize_for_overwrite(guards_.size());
  for (size_t i = 0; i < first_occurrences_; ++i) {
    values[i] = fetch(guards_[i], call, values, walks);
    if (!holds(guards_[i], values[i], values)) return static_cast<int>(i);
  }
  return first_occurrences_ < guards_.size() ? check_occurrences(values) : -1;
}

std::vector<bool> Guards::under_arguments(size_t skipped) const {
  std::vector<bool> flags;
  for (const Guard& guard : guards_) {
    const Source& source = guard.source;
    flags.push_back(source.route == Route::Argument ? std::cmp_greater_equal(source.index, skipped)
                                                    : source.parent >= 0 && flags[source.parent]);
  }
  return flags;
}

int Guards::check_state(const Invocation& call, Values& values) const {
  const std::vector<bool> is_to_come = under_arguments(call.count());
  Walks walks;
  values.assign(guards_.size(), nullptr);
  for (size_t i = 0; i < guards_.size(); ++i) {
    if (is_to_come[i]) continue;
    values[i] = fetch(guards_[i], call, values, walks);
    const Expectation& expectation = guards_[i].expectation;
    const bool compares = expectation.kind == Kind::Same || expectation.kind == Kind::Other;
    if (!(compares && is_to_come[expectation.number]) && !holds(guards_[i], values[i], values))
      return static_cast<int>(i);
    if (expectation.kind == Kind::Occurrences &&
        std::count(values.begin(), values.begin() + first_occurrences_, values[i]) !=
            expectation.number)
      return static_cast<int>(i);
  }
  return -1;
}

std::string Guards::describe_failure(int failed, const Values& values) const {
  PyObject* const value = values[failed];
  const Kind kind = guards_[failed].expectation.kind;
  if (value == nullptr) return "absent";
  if (kind == Kind::Length || kind == Kind::Filled) return c10::str("of length ", length_of(value));
  if (kind == Kind::Keys) return "keyed by " + describe(tuple_of(&PyTuple_Type, keys_of(value)));
  if (kind == Kind::Occurrences || kind == Kind::Other) return "not";
  if (kind == Kind::Same) return "another";
  const std::string found = describe(value);
  return found == labels_[failed].expected ? "one of another class, or of one that has changed"
                                           : found;
}

bool Guards::is_spent(int failed, const Values& values) const {
  const Guard& guard = guards_[failed];
  // A pinned object has died, or its class has been changed in a way that matters.
  return guard.source.route == Route::WeaklyPinned &&
         (values[failed] == Py_None || guard.expectation.kind != Kind::Same);
}

}  // namespace pliant::python
