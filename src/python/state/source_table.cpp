#include "python/state/source_table.h"

#include "capture/record/facts.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

constexpr int kMaxDepth = 1000;
constexpr size_t kMaxGuards = 500'000;

uint64_t mix(uint64_t seed, uint64_t value) {
  return c10::hash_combine(seed * 0x9e3779b97f4a7c15ULL, value);
}

bool is_key(handle key, const char* text) {
  return key && PyUnicode_Check(key.ptr()) &&
         PyUnicode_CompareWithASCIIString(key.ptr(), text) == 0;
}

/// Whether a source that reads a container by position leads to a key, and not to a dict's value.
bool leads_to_key(const Source& source, handle container) {
  return source.route == Route::Entry && !is_deque(container) &&
         (!PyDict_Check(container.ptr()) || source.index % 2 == 0);
}

}  // namespace

SourceTable::Place SourceTable::place_of(const Source& source, handle value) const {
  Place place{borrow(value), borrow(value),
              source.route == Route::Argument ? Role::Argument : Role::State};
  place.is_under_argument = source.route == Route::Argument;
  const uint64_t key = source.key && is_constant(source.key) ? PyObject_Hash(source.key.ptr()) : 0;
  place.path = mix(mix(static_cast<uint64_t>(source.route), source.index), key);
  if (source.parent < 0) {
    if (source.route == Route::Query) place.role = Role::Fixed;  // a setting
    if (source.route == Route::Pinned || source.route == Route::WeaklyPinned)
      place.path = reinterpret_cast<uintptr_t>(value.ptr());
    return place;
  }
  const Place& parent = places_[source.parent];
  PyObject* const container = parent.value.ptr();
  place.path = mix(parent.path, place.path);
  place.depth = parent.depth + 1;
  if (PyTuple_Check(container) || PySlice_Check(container))
    place.tuple_depth = parent.tuple_depth + 1;
  place.is_under_argument = parent.is_under_argument;
  const bool is_inside = source.route == Route::Item || source.route == Route::Element ||
                         source.route == Route::Entry || is_tensor(container) ||
                         PySlice_Check(container);
  if (is_inside ||
      (parent.role == Role::Argument && (source.route == Route::Query || PyCell_Check(container))))
    place.role = parent.role;
  if (source.route == Route::Query && is_deque(container)) place.role = Role::Fixed;  // its limit
  if (is_key(source.key, "_ragged_idx")) place.role = Role::Fixed;
  if (is_key(source.key, "_parameters") || is_key(source.key, "_buffers") ||
      is_key(source.key, "param_groups"))
    place.role = Role::Parameters;
  if (source.route == Route::Entry && !is_deque(container)) {  // as in an optimizer's state
    const bool is_own_key = leads_to_key(source, container);
    if (is_a(is_own_key ? value : handle(parent.last_key), as_type(ParameterClass)))
      place.role = Role::Parameters;
    if (is_own_key && !is_tensor(value)) place.role = Role::Fixed;
  }
  if (source.route == Route::Field && PyFunction_Check(container) &&
      source.index != offsetof(PyFunctionObject, func_globals)) {
    place.role = Role::Fixed;  // a frame does not tell a default from an equal argument
  }
  return place;
}

int SourceTable::add(Source source, Expectation expectation, handle value, std::string name,
                     std::string expected) {
  Place place = place_of(source, value);
  if (place.depth > kMaxDepth)
    throw Refusal("it reads a value that is nested more than " + std::to_string(kMaxDepth) +
                  " deep");
  if (places_.size() >= kMaxGuards)
    throw Refusal("it needs more than " + std::to_string(kMaxGuards) + " guards");
  if (expectation.kind == Kind::Instance) expectation.snapshot = snapshot_of(type_of(value));
  if (expectation.kind == Kind::Class) expectation.snapshot = snapshot_of(as_type(value));
  if (source.parent >= 0 && leads_to_key(source, places_[source.parent].value))
    places_[source.parent].last_key = borrow(value);
  Label label{std::move(name), frontend_.where(), std::move(expected)};
  if (place.is_under_argument &&
      (expectation.kind == Kind::Instance || expectation.kind == Kind::Exactly))
    label.class_name = signature_of(type_of(value));
  places_.push_back(std::move(place));
  return guards_.add(std::move(source), std::move(expectation), std::move(label));
}

int SourceTable::add_repeat(Source source, int earlier, handle value, std::string name,
                            const char* noun) {
  const int index = add(std::move(source), {Kind::Same, earlier}, value, std::move(name),
                        c10::str("the same ", noun, " as ", name_of(earlier)));
  places_[index].stand_in = places_[earlier].stand_in;
  return index;
}

void SourceTable::expect_more(int source, Expectation expectation, std::string expected) {
  const object value = places_[source].value;
  add({Route::Itself, source}, std::move(expectation), value, name_of(source), std::move(expected));
}

int SourceTable::source_behind(handle stand_in) const {
  const auto it = behind_.find(stand_in.ptr());
  return it != behind_.end() ? it->second : -1;
}

std::shared_ptr<ClassSnapshot> SourceTable::snapshot_of(PyTypeObject* type) {
  if (!is_mutable(type)) return nullptr;
  std::shared_ptr<ClassSnapshot>& snapshot = snapshots_[type];
  if (!snapshot) snapshot = std::make_shared<ClassSnapshot>(type);
  return snapshot;
}

}  // namespace pliant::python
