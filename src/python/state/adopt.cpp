#include "python/state/adopt.h"

#include "capture/capture.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;
using Place = SourceTable::Place;
using Role = SourceTable::Role;

constexpr int kMaxTupleNesting = 100;
constexpr size_t kMaxSymbolicNumbers = 256;  // any more are data in a list, and are constants

/// The plan takes it as the int or the float that it converts to.
int adopt_numpy_number(PythonState& state, Source source, handle value, const std::string& name) {
  static const handle to_int = import_name("operator", "index");
  const Expr number = variable_expression_of(value).value();
  const bool is_int = number.type() == shape::Type::Int;
  const int index =
      state.sources.add(std::move(source), {Kind::Exactly, 0, borrow(as_object(type_of(value)))},
                        value, name, c10::str("a ", type_of(value)->tp_name));
  const object convert = borrow(is_int ? to_int : as_object(&PyFloat_Type));
  const int converted = state.sources.add({Route::Query, index, 0, convert, py::tuple()},
                                          {is_int ? Kind::Int : Kind::Float}, convert(value), name,
                                          is_int ? "an int" : "a float");
  state.inputs.add_number(
      index, converted, to_numpy(state.recorder.inputs().add_number(number, name), type_of(value)));
  return index;
}

int adopt_number(PythonState& state, Source source, handle value, std::string name,
                 const Place& place) {
  const std::optional<Expr> number =
      PyBool_Check(value.ptr()) ? std::nullopt : variable_expression_of(value);
  const bool may_vary = state.settings.dynamic && state.recorder.assumptions().symbolic_numbers &&
                        place.role != Role::Fixed &&
                        state.inputs.sources().numbers.size() < kMaxSymbolicNumbers;
  if (!number || !may_vary ||
      (place.role != Role::Argument &&
       !state.settings.history.has_varied(place.path, number->hint()))) {
    return state.sources.add(std::move(source), {Kind::Constant, 0, borrow(value)}, value,
                             std::move(name), describe(value));
  }
  if (is_numpy_scalar(type_of(value)))
    return adopt_numpy_number(state, std::move(source), value, name);
  const bool is_int = number->type() == shape::Type::Int;
  const int index = state.sources.add(std::move(source), {is_int ? Kind::Int : Kind::Float}, value,
                                      name, is_int ? "an int" : "a float");
  state.inputs.add_number(index, index,
                          to_python(state.recorder.inputs().add_number(*number, name)));
  return index;
}

/// Whether a constant tuple's place has held other numbers, as Adam's `betas` do under a scheduler.
bool numbers_have_varied(PythonState& state, const Place& place) {
  if (place.role == Role::Fixed) return false;
  size_t digest = 0;
  for (const object& item : keys_of(place.value)) {
    if (const std::optional<Expr> number = variable_expression_of(item))
      digest = c10::get_hash(digest, number->hint());
  }
  return state.settings.history.has_varied(~place.path, static_cast<int64_t>(digest));
}

void adopt_tuple(PythonState& state, int source) {
  const object tuple = state.sources[source].value;
  if (is_constant(tuple)) state.sources[source].role = Role::Argument;  // so its numbers may vary
  if (state.sources[source].tuple_depth >= kMaxTupleNesting)
    throw Refusal("tuples are nested more than " + std::to_string(kMaxTupleNesting) + " deep");
  const bool is_slice = PySlice_Check(tuple.ptr());
  std::vector<object> items = keys_of(tuple);
  if (!is_slice)
    state.sources.expect_more(source, {Kind::Length, std::ssize(items)},
                              "of length " + std::to_string(items.size()));
  bool swapped = false;
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
    const auto offset =
        static_cast<Py_ssize_t>(offsetof(PySliceObject, start) + i * sizeof(PyObject*));
    const object stand_in =
        adopt(state, {is_slice ? Route::Field : Route::Element, source, is_slice ? offset : i},
              items[i], state.sources.name_of(source) + "[" + std::to_string(i) + "]");
    swapped |= !std::exchange(items[i], stand_in).is(stand_in);
  }
  const handle attributes = existing_dict(tuple.ptr());
  if (swapped && attributes && PyDict_GET_SIZE(attributes.ptr()) > 0)
    throw Refusal(state.sources.name_of(source) + " is a tuple with attributes");
  if (swapped) state.sources[source].stand_in = tuple_of(type_of(tuple), items);
  state.sources.index_stand_in(source);
}

void adopt_method(PythonState& state, int source) {
  const object method = state.sources[source].value;
  const auto part = [&](size_t offset, const std::string& name) {
    return adopt(state, {Route::Field, source, static_cast<Py_ssize_t>(offset)},
                 field_at(method, static_cast<Py_ssize_t>(offset)), name);
  };
  if (PyMethod_Check(method.ptr())) {
    const object function =
        part(offsetof(PyMethodObject, im_func), state.sources.name_of(source) + ".__func__");
    const object self = part(offsetof(PyMethodObject, im_self),
                             state.sources.guards().source(source).route == Route::Function
                                 ? "self"
                                 : state.sources.name_of(source) + ".__self__");
    if (!self.is(handle(PyMethod_GET_SELF(method.ptr()))))
      state.sources[source].stand_in = steal(PyMethod_New(function.ptr(), self.ptr()));
    return;
  }
  const auto wrapper = unbind_method_wrapper(method);
  const handle self =
      wrapper
          ? wrapper->second
          : handle(PyCFunction_Check(method.ptr()) ? PyCFunction_GET_SELF(method.ptr()) : nullptr);
  if (!self || PyModule_Check(self.ptr()) || is_constant(self)) return;
  const object receiver = adopt(state, {Route::Pinned, -1, 0, borrow(self)}, self,
                                state.sources.name_of(source) + ".__self__");
  if (receiver.is(self)) return;
  if (is_tensor(self))
    throw Refusal(state.sources.name_of(source) + " is a method bound to a tensor");
  state.sources[source].stand_in =
      wrapper ? wrapper->first.attr("__get__")(receiver)
              : steal(PyCFunction_New(reinterpret_cast<PyCFunctionObject*>(method.ptr())->m_ml,
                                      receiver.ptr()));
  state.sources.index_stand_in(source);
}

int adopt_object(PythonState& state, Source source, handle value, std::string name,
                 Category category) {
  PyObject* const raw = value.ptr();
  const bool in_python = PyFunction_Check(raw) || PyMethod_Check(raw);
  // The value inside a subclass of int, float or str, such as an enum, is not in any attribute.
  const bool is_value = PyLong_Check(raw) || PyFloat_Check(raw) || PyUnicode_Check(raw);
  Expectation expectation = instance_of(value);
  if (category == Category::Class) expectation = {Kind::Class, assign_tag(as_type(value))};
  if ((category == Category::Routine && !in_python) || is_value)
    expectation = {Kind::Identical, 0, borrow(value)};
  const int index = state.sources.add(std::move(source), std::move(expectation), value,
                                      std::move(name), describe(value));
  if (category == Category::Tuple) adopt_tuple(state, index);
  if (category == Category::Routine) adopt_method(state, index);
  // A tuple has no identity worth keeping, unless it has attributes.
  if (category != Category::Tuple ||
      (type_of(value)->tp_dictoffset != 0 && state.sources[index].stand_in.is(value)))
    state.objects.add(index);
  if (category == Category::Deque)
    add_source(state, {Route::Query, index, 0, borrow(deque_limit_query()), py::tuple()},
               deque_limit_query()(value), state.sources.name_of(index) + ".maxlen");
  if (is_container(category) && !PyFrozenSet_Check(raw))
    state.objects.copy_container(*state.objects.find(value));
  return index;
}

int adopt_plain_tensor(PythonState& state, Source source, handle value, const std::string& name) {
  const at::Tensor& real = THPVariable_Unpack(value.ptr());
  require_real(real, name);
  return adopt_tensor(state, std::move(source), value, name, real);
}

}  // namespace

void require_real(const at::Tensor& tensor, const std::string& name) {
  if (capture::Traced::of(tensor) != nullptr)
    throw Refusal(name + " is a tensor that is left over from another capture", true);
}

int add_source(PythonState& state, Source source, handle value, std::string name) {
  if (!value)
    return state.sources.add(std::move(source), {Kind::Absent}, value, std::move(name), "absent");
  const Place place =
      state.sources.place_of(source, value);  // which keeps it, whatever other threads do
  const Category category = categorize(value);
  if (category == Category::Number)
    throw Refusal(name + " is a symbolic number left over from another capture");
  if (const TensorKind* kind = TensorKind::of(type_of(value));
      kind != nullptr && kind->admits(value))
    return kind->adopt(state, std::move(source), value, name);
  if (category == Category::Tensor)
    return adopt_plain_tensor(state, std::move(source), value, name);
  if (const Known* known = state.objects.find(value))
    return state.sources.add_repeat(std::move(source), known->source, value, std::move(name),
                                    "object");
  const bool is_tuple = PyTuple_Check(value.ptr()) || PySlice_Check(value.ptr());
  const auto may_vary = [&] {
    return state.settings.dynamic &&
           (place.role == Role::Argument || numbers_have_varied(state, place));
  };
  if (category == Category::Constant && !(is_tuple && may_vary()))
    return adopt_number(state, std::move(source), value, std::move(name), place);
  return adopt_object(state, std::move(source), value, std::move(name),
                      is_tuple ? Category::Tuple : category);
}

object adopt(PythonState& state, Source source, handle value, std::string name) {
  return state.sources[add_source(state, std::move(source), value, std::move(name))].stand_in;
}

int pin(PythonState& state, handle value) {
  if (PyType_Check(value.ptr()) && is_born_class(as_type(value)))
    return pin(state, as_object(as_type(value)->tp_base));
  if (const Known* known = state.objects.find(value)) return known->source;
  const bool weakly = type_of(value)->tp_weaklistoffset != 0;
  std::string name = "<" + std::string(type_of(value)->tp_name) + ">";
  if (PyType_Check(value.ptr())) name = as_type(value)->tp_name;
  if (PyFunction_Check(value.ptr()))
    name = py::str(reinterpret_cast<PyFunctionObject*>(value.ptr())->func_qualname);
  if (const char* module = PyModule_Check(value.ptr()) ? PyModule_GetName(value.ptr()) : nullptr)
    name = module;
  PyErr_Clear();
  return add_source(state,
                    {weakly ? Route::WeaklyPinned : Route::Pinned, -1, 0,
                     weakly ? steal(PyWeakref_NewRef(value.ptr(), nullptr)) : borrow(value)},
                    value, name);
}

std::vector<capture::DimensionSpec> dimensions_of(PythonState& state, int source) {
  const Place place = state.sources[source];
  const handle tensor = place.value;
  const std::string name = state.sources.name_of(source);
  const at::Tensor& real = THPVariable_Unpack(tensor.ptr());
  std::vector<capture::DimensionSpec> dims(real.dim());
  for (int64_t d = 0; d < real.dim(); ++d) {
    dims[d].is_static =
        !state.settings.dynamic ||
        (place.role == Role::Parameters &&
         !state.settings.history.has_varied(c10::get_hash(place.path, d), real.size(d)));
  }
  if (!has_marks(tensor.ptr())) return dims;
  for (const handle mark : for_real([&] { return state.settings.read_marks(tensor, name); })) {
    const auto [dim, is_static, low, high] =
        mark.cast<std::tuple<size_t, bool, int64_t, std::optional<int64_t>>>();
    dims.at(dim) = {is_static, is_static ? std::nullopt
                                         : std::optional(shape::Range{
                                               low, high.value_or(shape::Range::kHighest)})};
  }
  return dims;
}

void require_compilable(const at::Tensor& real, const std::string& name) {
  try {
    capture::dtype_of(real);
  } catch (const Refusal& refusal) {
    throw Refusal(name + ": " + refusal.what(), true);  // no guard tells it from a good one
  }
}

std::optional<int> adopt_again(PythonState& state, const Source& source, handle tensor,
                               const std::string& name) {
  if (state.recorder.assumptions().distinct_inputs) return std::nullopt;
  const std::optional<int> earlier = state.inputs.find(tensor);
  return earlier ? state.sources.add_repeat(source, *earlier, tensor, name, "tensor") : earlier;
}

int adopt_tensor(PythonState& state, Source source, handle value, const std::string& name,
                 const at::Tensor& real) {
  if (const std::optional<int> index = adopt_again(state, source, value, name)) return *index;
  const int index = state.sources.add(std::move(source), {Kind::Tensor}, value, name, "a tensor");
  require_compilable(real, name);
  state.inputs.add_tensor(
      index, capture::add_input(state.recorder, real, name, dimensions_of(state, index)));
  return index;
}

}  // namespace pliant::python
