// The part of Outside that gives each value a guard and a stand-in.
#include "python/state/state.h"
#include "python/subclasses/jagged.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

constexpr int kMaxTupleNesting = 100;
constexpr int kMaxDepth = 1000;
constexpr size_t kMaxGuards = 500'000;
constexpr size_t kMaxSymbolicNumbers = 256;  // any more are data in a list, and are constants

uint64_t mix(uint64_t seed, uint64_t value) {
  return c10::hash_combine(seed * 0x9e3779b97f4a7c15ULL, value);
}

bool is_key(handle key, const char* text) {
  return key && PyUnicode_Check(key.ptr()) &&
         PyUnicode_CompareWithASCIIString(key.ptr(), text) == 0;
}

}  // namespace

bool History::has_varied(uint64_t place, int64_t value) {
  auto& [first, varied] = seen_.try_emplace(place, value, false).first->second;
  return varied = varied || first != value;
}

Outside::Place Outside::place_of(const Source& source, handle value) {
  Place place{borrow(value), borrow(value),
              source.route == Route::Argument ? Region::Argument : Region::State};
  place.is_under_argument = source.route == Route::Argument;
  const uint64_t key = source.key && is_constant(source.key) ? PyObject_Hash(source.key.ptr()) : 0;
  place.path = mix(mix(static_cast<uint64_t>(source.route), source.index), key);
  if (source.parent < 0) {
    if (source.route == Route::Query) place.region = Region::Fixed;  // a setting
    if (source.route == Route::Pinned || source.route == Route::WeaklyPinned)
      place.path = reinterpret_cast<uintptr_t>(value.ptr());
    return place;
  }
  const Place& parent = places_[source.parent];
  place.path = mix(parent.path, place.path);
  place.depth = parent.depth + 1;
  place.is_under_argument = parent.is_under_argument;
  const bool is_inside = source.route == Route::Item || source.route == Route::Element ||
                         source.route == Route::Entry || is_tensor(parent.value) ||
                         PySlice_Check(parent.value.ptr());
  if (is_inside) place.region = parent.region;
  if (is_key(source.key, "_ragged_idx")) place.region = Region::Fixed;
  if (is_key(source.key, "_parameters") || is_key(source.key, "_buffers") ||
      is_key(source.key, "param_groups"))
    place.region = Region::Parameters;
  if (source.route == Route::Entry) {  // as in an optimizer's state
    const Py_ssize_t own_key =
        source.index - (PyDict_Check(parent.value.ptr()) ? source.index % 2 : 0);
    if (is_a(find(parent.value)->real_contents[own_key], as_type(ParameterClass)))
      place.region = Region::Parameters;
    if (source.index == own_key && !is_tensor(value)) place.region = Region::Fixed;
  }
  if (source.route == Route::Field && PyFunction_Check(parent.value.ptr()) &&
      source.index != offsetof(PyFunctionObject, func_globals)) {
    place.region = Region::Fixed;  // a frame does not tell a default from an equal argument
  }
  return place;
}

int Outside::record(Source source, Expectation expectation, handle value, std::string name,
                    std::string expected) {
  Place place = place_of(source, value);
  if (place.depth > kMaxDepth)
    throw Refusal("it reads a value that is nested more than " + std::to_string(kMaxDepth) +
                  " deep");
  if (places_.size() >= kMaxGuards)
    throw Refusal("it needs more than " + std::to_string(kMaxGuards) + " guards");
  if (expectation.kind == Kind::Instance) expectation.snapshot = snapshot_of(type_of(value));
  if (expectation.kind == Kind::Class) expectation.snapshot = snapshot_of(as_type(value));
  places_.push_back(std::move(place));
  return guards.add(std::move(source), std::move(expectation),
                    {std::move(name), recorder_.frontend().where(), std::move(expected)});
}

std::shared_ptr<ClassSnapshot> Outside::snapshot_of(PyTypeObject* type) {
  if (!is_mutable(type)) return nullptr;
  std::shared_ptr<ClassSnapshot>& snapshot = snapshots_[type];
  if (!snapshot) snapshot = std::make_shared<ClassSnapshot>(type);
  return snapshot;
}

void Outside::rely_on(PyTypeObject* type, handle name) {
  if (!is_mutable(type)) return;
  pin(as_object(type));
  snapshot_of(type)->rely_on(name);
}

void Outside::expect_more(int source, Expectation expectation, std::string expected) {
  const object value = places_[source].value;
  record({Route::Itself, source}, std::move(expectation), value, name_of(source),
         std::move(expected));
}

object Outside::adopt(Source source, handle value, std::string name) {
  return places_[follow(std::move(source), value, std::move(name))].stand_in;
}

int Outside::follow(Source source, handle value, std::string name) {
  if (!value) return record(std::move(source), {Kind::Absent}, value, std::move(name), "absent");
  const Place place = place_of(source, value);  // which keeps it, whatever other threads do
  const Category category = categorize(value);
  if (category == Category::Number)
    throw Refusal(name + " is a symbolic number left over from another capture");
  if (type_of(value) == as_type(nested_tensor_class()))
    return follow_nested(std::move(source), value, name);
  if (type_of(value) == distributed.dtensor)
    return follow_dtensor(std::move(source), value, name, place);
  if (category == Category::Tensor) return follow_tensor(std::move(source), value, name, place);
  if (const Known* known = find(value)) {
    const int index = record(std::move(source), {Kind::Same, known->source}, value, std::move(name),
                             "the same object as " + name_of(known->source));
    places_[index].stand_in = places_[known->source].stand_in;
    return index;
  }
  const bool is_tuple = PyTuple_Check(value.ptr()) || PySlice_Check(value.ptr());
  const bool may_vary = place.region == Region::Argument && settings_.dynamic;
  if (category == Category::Constant && !(is_tuple && may_vary))
    return follow_number(std::move(source), value, std::move(name), place);
  return follow_object(std::move(source), value, std::move(name),
                       is_tuple ? Category::Tuple : category);
}

int Outside::follow_number(Source source, handle value, std::string name, const Place& place) {
  const std::optional<Expr> number =
      PyBool_Check(value.ptr()) ? std::nullopt : variable_expression_of(value);
  const bool may_vary = settings_.dynamic && recorder_.assumptions().symbolic_numbers &&
                        place.region != Region::Fixed &&
                        number_sources.size() < kMaxSymbolicNumbers;
  if (!number || !may_vary ||
      (place.region != Region::Argument &&
       !settings_.history.has_varied(place.path, number->hint()))) {
    return record(std::move(source), {Kind::Constant, 0, borrow(value)}, value, std::move(name),
                  describe(value));
  }
  if (is_numpy_scalar(type_of(value))) return follow_numpy_number(std::move(source), value, name);
  const bool is_int = number->type() == shape::Type::Int;
  const int index = record(std::move(source), {is_int ? Kind::Int : Kind::Float}, value, name,
                           is_int ? "an int" : "a float");
  number_sources.push_back(index);
  places_[index].stand_in = to_python(recorder_.inputs().add_number(*number, name));
  stand_in_sources_[places_[index].stand_in.ptr()] = index;
  return index;
}

/// The plan takes it as the int or the float that it converts to.
int Outside::follow_numpy_number(Source source, handle value, const std::string& name) {
  static const handle to_int = import_name("operator", "index");
  const Expr number = variable_expression_of(value).value();
  const bool is_int = number.type() == shape::Type::Int;
  const int index = record(std::move(source), {Kind::Exactly, 0, borrow(as_object(type_of(value)))},
                           value, name, c10::str("a ", type_of(value)->tp_name));
  const object convert = borrow(is_int ? to_int : as_object(&PyFloat_Type));
  number_sources.push_back(record({Route::Query, index, 0, convert, py::tuple()},
                                  {is_int ? Kind::Int : Kind::Float}, convert(value), name,
                                  is_int ? "an int" : "a float"));
  places_[index].stand_in = to_numpy(recorder_.inputs().add_number(number, name), type_of(value));
  stand_in_sources_[places_[index].stand_in.ptr()] = index;
  return index;
}

int Outside::follow_object(Source source, handle value, std::string name, Category category) {
  PyObject* const raw = value.ptr();
  const bool in_python = PyFunction_Check(raw) || PyMethod_Check(raw);
  // The value inside a subclass of int, float or str, such as an enum, is not in any attribute.
  const bool is_value = PyLong_Check(raw) || PyFloat_Check(raw) || PyUnicode_Check(raw);
  Expectation expectation = instance_of(value);
  if (category == Category::Class) expectation = {Kind::Class, assign_tag(as_type(value))};
  if ((category == Category::Routine && !in_python) || is_value)
    expectation = {Kind::Identical, 0, borrow(value)};
  const int index =
      record(std::move(source), std::move(expectation), value, std::move(name), describe(value));
  if (category == Category::Tuple) follow_tuple(index);
  if (category == Category::Routine) follow_method(index);
  // A tuple has no identity worth keeping, unless it has attributes.
  if (category != Category::Tuple ||
      (type_of(value)->tp_dictoffset != 0 && places_[index].stand_in.is(value)))
    known_.emplace(raw, Known{index});
  if (is_container(category) && !PyFrozenSet_Check(raw)) follow_container(*find(value));
  return index;
}

void Outside::follow_container(Known& known) {
  const handle container = real(known);
  if (PyDict_Check(container.ptr())) known.version = dict_version(container.ptr());
  known.copy = copy_of(container);
  if (!known.copy)
    throw Refusal(name_of(known.source) + " is " + describe(container) +
                  ", a container with a __del__ or with state in C");
  places_[known.source].stand_in = known.copy;
  originals_[known.copy.ptr()] = container.ptr();
}

void Outside::follow_tuple(int source) {
  const object tuple = places_[source].value;
  if (++nesting_ > kMaxTupleNesting)
    throw Refusal("tuples are nested more than " + std::to_string(kMaxTupleNesting) + " deep");
  const bool is_slice = PySlice_Check(tuple.ptr());
  std::vector<object> items = keys_of(tuple);
  if (!is_slice)
    expect_more(source, {Kind::Length, std::ssize(items)},
                "of length " + std::to_string(items.size()));
  bool swapped = false;
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
    const auto offset =
        static_cast<Py_ssize_t>(offsetof(PySliceObject, start) + i * sizeof(PyObject*));
    const object stand_in =
        adopt({is_slice ? Route::Field : Route::Element, source, is_slice ? offset : i}, items[i],
              name_of(source) + "[" + std::to_string(i) + "]");
    swapped |= !std::exchange(items[i], stand_in).is(stand_in);
  }
  --nesting_;
  const handle attributes = existing_dict(tuple.ptr());
  if (swapped && attributes && PyDict_GET_SIZE(attributes.ptr()) > 0)
    throw Refusal(name_of(source) + " is a tuple with attributes");
  if (swapped) places_[source].stand_in = tuple_of(type_of(tuple), items);
  stand_in_sources_.emplace(places_[source].stand_in.ptr(), source);
}

void Outside::follow_method(int source) {
  const object method = places_[source].value;
  const auto part = [&](size_t offset, const std::string& name) {
    return adopt({Route::Field, source, static_cast<Py_ssize_t>(offset)},
                 field_at(method, static_cast<Py_ssize_t>(offset)), name);
  };
  if (PyMethod_Check(method.ptr())) {
    const object function = part(offsetof(PyMethodObject, im_func), name_of(source) + ".__func__");
    const object self = part(
        offsetof(PyMethodObject, im_self),
        guards.source(source).route == Route::Function ? "self" : name_of(source) + ".__self__");
    if (!self.is(handle(PyMethod_GET_SELF(method.ptr()))))
      places_[source].stand_in = steal(PyMethod_New(function.ptr(), self.ptr()));
    return;
  }
  const auto wrapper = unbind_method_wrapper(method);
  const handle self =
      wrapper
          ? wrapper->second
          : handle(PyCFunction_Check(method.ptr()) ? PyCFunction_GET_SELF(method.ptr()) : nullptr);
  if (!self || PyModule_Check(self.ptr()) || is_constant(self)) return;
  const object receiver =
      adopt({Route::Pinned, -1, 0, borrow(self)}, self, name_of(source) + ".__self__");
  if (receiver.is(self)) return;
  if (is_tensor(self)) throw Refusal(name_of(source) + " is a method bound to a tensor");
  places_[source].stand_in =
      wrapper ? wrapper->first.attr("__get__")(receiver)
              : steal(PyCFunction_New(reinterpret_cast<PyCFunctionObject*>(method.ptr())->m_ml,
                                      receiver.ptr()));
  stand_in_sources_.emplace(places_[source].stand_in.ptr(), source);
}

int Outside::pin(handle value) {
  if (const Known* known = find(value)) return known->source;
  const bool weakly = type_of(value)->tp_weaklistoffset != 0;
  std::string name = "<" + std::string(type_of(value)->tp_name) + ">";
  if (PyType_Check(value.ptr())) name = as_type(value)->tp_name;
  if (PyFunction_Check(value.ptr()))
    name = py::str(reinterpret_cast<PyFunctionObject*>(value.ptr())->func_qualname);
  if (const char* module = PyModule_Check(value.ptr()) ? PyModule_GetName(value.ptr()) : nullptr)
    name = module;
  PyErr_Clear();
  return follow({weakly ? Route::WeaklyPinned : Route::Pinned, -1, 0,
                 weakly ? steal(PyWeakref_NewRef(value.ptr(), nullptr)) : borrow(value)},
                value, name);
}

void Outside::identify(handle value) {
  if (const handle real = real_tensor(value)) {
    attributes(value);  // makes the real tensor known
    value = real;
  }
  Known& known = *find(value);
  value = original(value);
  const Route route = guards.source(known.source).route;
  if (std::exchange(known.identified, true) || route == Route::Pinned ||
      route == Route::WeaklyPinned)
    return;
  if (type_of(value)->tp_weaklistoffset == 0) {
    expect_more(known.source, {Kind::Identical, 0, borrow(value)},
                "the same object as when captured");
    return;
  }
  record({Route::WeaklyPinned, -1, 0, steal(PyWeakref_NewRef(value.ptr(), nullptr))},
         {Kind::Same, known.source}, value, name_of(known.source),
         "the same object as when captured");
}

/// Guards which of the objects that are read are this one. Pinning it is the cheaper guard, but
/// would cost a capture for each object that a caller passes.
void Outside::tell_apart(handle value) {
  const Place& place = places_[source_of(value)];
  const bool varies =
      place.is_under_argument ||
      settings_.history.has_varied(mix(place.path, 1), std::bit_cast<int64_t>(value.ptr()));
  varies ? guard_distinct(value) : identify(value);
}

handle Outside::real_tensor(handle traced) const {
  const auto it = traced_sources_.find(traced.ptr());
  return it != traced_sources_.end() ? handle(places_[it->second].value) : handle();
}

void Outside::guard_class(handle traced) {
  if (const handle real = real_tensor(traced))
    expect_more(traced_sources_.at(traced.ptr()), instance_of(real), describe(real));
}

int Outside::source_behind(handle stand_in) const {
  const auto it = stand_in_sources_.find(stand_in.ptr());
  return it != stand_in_sources_.end() ? it->second : -1;
}

handle Outside::identify_behind(handle stand_in) {
  const int source = source_behind(stand_in);
  expect_more(source, {Kind::Identical, 0, places_[source].value},
              "the same object as when captured");
  return places_[source].value;
}

bool Outside::guard_is(handle a, handle b) {
  const auto source = [&](handle value) {
    if (source_behind(value) >= 0) return source_behind(value);
    const object plain = specialize(value);
    return record({Route::Pinned, -1, 0, plain}, {Kind::Identical, 0, plain}, plain,
                  describe(plain), "itself");
  };
  const int first = source(a);
  const int second = source(b);
  const bool same = places_[first].value.is(places_[second].value);
  expect_more(first, {same ? Kind::Same : Kind::Other, second},
              (same ? "the same object as " : "another object than ") + name_of(second));
  return same;
}

void Outside::guard_distinct(handle value) {
  if (real_tensor(value)) distinct_.insert(traced_sources_.at(value.ptr()));
  if (const Known* known = find(value); known != nullptr && !PyType_Check(value.ptr()))
    distinct_.insert(known->source);
}

std::vector<object> Outside::values() const {
  std::vector<object> list;
  std::ranges::transform(places_, std::back_inserter(list), &Place::value);
  return list;
}

void Outside::seal() {
  std::unordered_map<PyObject*, int> as_inputs;
  std::unordered_map<PyObject*, int64_t> as_sources;
  for (const int input : tensor_sources) ++as_inputs[places_[input].value.ptr()];
  for (const Place& place : places_) ++as_sources[place.value.ptr()];
  for (const int source : std::exchange(distinct_, {})) {
    PyObject* const value = places_[source].value.ptr();
    if (as_inputs[value] > 1) throw capture::Retry(&capture::Assumptions::distinct_inputs);
    expect_more(source, {Kind::Occurrences, as_sources[value]},
                "distinct from every other object that is read");
  }
}

}  // namespace pliant::python
