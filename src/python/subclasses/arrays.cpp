#include "python/subclasses/arrays.h"

#include "capture/record/writes.h"
#include "python/observer/calls.h"
#include "python/state/adopt.h"
#include "python/state/identity.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

constexpr const char* kLayer = "pliant._numpy.array";

// Both are null until NumPy has been imported, and are guarded by the GIL.
PyTypeObject* array_class = nullptr;
PyTypeObject* proxy_class = nullptr;

/// A tensor on an array's memory, or None if there can be none.
object as_tensor(handle array) {
  static const handle from_numpy = import_name("torch", "from_numpy");
  constexpr std::string_view kTypes = "?bBhilefd";
  const object flags = array.attr("flags");
  if (!flags.attr("writeable").cast<bool>() || !flags.attr("aligned").cast<bool>() ||
      kTypes.find(array.attr("dtype").attr("char").cast<std::string>()) == std::string_view::npos)
    return py::none();
  try {
    const capture::Recorder::Pause pause;
    return from_numpy(array);
  } catch (const py::error_already_set&) {  // for its strides, or the order of its bytes
    return py::none();
  }
}

/// A quick test that most callables fail.
bool may_be_numpys(handle callee) {
  const auto starts = [](const char* name) { return std::string_view(name).starts_with("numpy"); };
  const auto is_named = [&](handle name) {
    return name && PyUnicode_Check(name.ptr()) && starts(PyUnicode_AsUTF8(name.ptr()));
  };
  PyObject* const raw = callee.ptr();
  if (PyFunction_Check(raw)) return is_named(PyFunction_GET_MODULE(raw));
  if (PyType_Check(raw)) return starts(as_type(callee)->tp_name);
  if (!PyCFunction_Check(raw)) return starts(type_of(callee)->tp_name);
  const auto& function = *reinterpret_cast<PyCFunctionObject*>(raw);
  return is_named(function.m_module) ||
         (function.m_self != nullptr && starts(Py_TYPE(function.m_self)->tp_name));
}

struct ArrayKind final : TensorKind {
  void load() const override {
    if (array_class != nullptr ||
        PyDict_GetItemString(PyImport_GetModuleDict(), "numpy") == nullptr)
      return;
    proxy_class = as_type(import_name(kLayer, "Array"));
    array_class = as_type(import_name("numpy", "ndarray"));
  }
  [[nodiscard]] bool matches(PyTypeObject* type) const override { return type == array_class; }
  [[nodiscard]] bool admits(handle value) const override { return !as_tensor(value).is_none(); }
  [[nodiscard]] bool is_proxy(handle value) const override { return type_of(value) == proxy_class; }

  int adopt(PythonState& state, Source source, handle value,
            const std::string& name) const override {
    static const handle query = py::cpp_function(as_tensor).release();
    const int index = state.sources.add(
        std::move(source), {Expectation::Kind::Exactly, 0, borrow(as_object(array_class))}, value,
        name, "an array");
    const object tensor =
        python::adopt(state, {Source::Route::Query, index, 0, borrow(query), py::tuple()},
                      as_tensor(value), name);
    const Untraced untraced;
    state.sources[index].stand_in = as_object(proxy_class)(tensor);
    state.sources.index_stand_in(index);
    return index;
  }

  [[nodiscard]] object redirect_call(PythonState& state, handle callee) const override {
    if (array_class == nullptr || !may_be_numpys(callee)) return {};
    static const handle stand_in_for = import_name(kLayer, "stand_in_for_function");
    object other = for_real([&] { return stand_in_for(callee); });
    if (other.is_none()) return {};
    if (state.objects.knows(callee)) identify(state, callee);
    return other;
  }

  [[nodiscard]] object redirect_attribute(PythonState& /*state*/, handle owner,
                                          handle name) const override {
    if (!is_symbolic(owner) || PyUnicode_CompareWithASCIIString(name.ptr(), "item") != 0 ||
        !is_numpy_scalar(type_of(example_of(owner))))
      return {};
    static const handle scalar = import_name(kLayer, "Scalar");
    return scalar(to_python(expression_of(owner).value()));
  }
};

Model by_layer(const char* name) {
  return [name](NativeCall& call) {
    if (array_class == nullptr) refuse(call);
    return follow_call(call.observer, py::module_::import(kLayer).attr(name), call.operands,
                       call.keywords);
  };
}

}  // namespace

const TensorKind& array_kind() {
  static constexpr ArrayKind kKind;
  return kKind;
}

void add_array_models(Models& models) {
  models["torch._C.TensorBase.numpy"] = by_layer("from_tensor");
  models["torch._C._VariableFunctionsClass.from_numpy"] = by_layer("to_tensor");
  for (const char* owner : {"numpy.generic.", "numpy.float64.", "numpy.int64."})
    models[std::string(owner) + "item"] = just_run;
  models["pliant._C.as_numpy_scalar"] = [](NativeCall& call) {
    const bool can_vary = variable_expression_of(call[1](0)).has_value();
    return can_vary ? to_numpy(expression_of(call[0]).value(), as_type(call[1]))
                    : call[1](specialize(call[0]));
  };
  models["pliant._C.imitate_view"] = [](NativeCall& call) {
    capture::imitate_view(call.observer.recorder(), THPVariable_Unpack(call[0].ptr()),
                          THPVariable_Unpack(call[1].ptr()), "a view that NumPy has made");
    return py::none();
  };
}

}  // namespace pliant::python
