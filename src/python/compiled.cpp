#include "python/compiled.h"

#include "explain/html.h"
#include "python/function.h"
#include "python/save.h"
#include "python/saving/loaded.h"
#include "python/state/reads.h"

namespace pliant::python {
namespace {

// Written against the C API, for its vectorcall entry.
struct Compiled {
  PyObject base;
  vectorcallfunc vectorcall;
  PyObject* wrapped;
  PyObject* dict;
  PyObject* weak_references;
  Function* function;
  PyObject* lender;  // the object that owns `function`, if this one does not
};

PyTypeObject* compiled_type = nullptr;

Compiled& unpack(handle self) {
  if (type_of(self) != compiled_type)
    throw py::type_error("expected a function made by pliant.compile");
  return *reinterpret_cast<Compiled*>(self.ptr());
}

PyObject* vectorcall(PyObject* self, PyObject* const* arguments, size_t count, PyObject* keywords) {
  const auto& compiled = *reinterpret_cast<Compiled*>(self);
  const Invocation call{compiled.wrapped, arguments, static_cast<size_t>(PyVectorcall_NARGS(count)),
                        keywords};
  return raising_in_python([&] { return compiled.function->call(call); });
}

/// For a method of a compiled module, which runs natively.
PyObject* call_method(PyObject* self, PyObject* const* arguments, size_t count,
                      PyObject* keywords) {
  const auto& compiled = *reinterpret_cast<Compiled*>(self);
  return raising_in_python([&] {
    const NativeRun native({.owner = compiled.function, .is_method = true});
    return steal(PyObject_Vectorcall(compiled.wrapped, arguments, count, keywords));
  });
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr || instance == Py_None ? Py_NewRef(self)
                                                    : PyMethod_New(self, instance);
}

PyObject* reduce(PyObject* self, PyObject* /*unused*/) {
  return raising_in_python([&] {
    static const handle reduce_function = import_name("pliant._api", "reduce_function");
    return reduce_function(handle(self));
  });
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  const auto& compiled = *reinterpret_cast<Compiled*>(self);
  Py_VISIT(compiled.wrapped);
  Py_VISIT(compiled.dict);
  Py_VISIT(compiled.lender);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

// Like a tuple it has no tp_clear: a cycle through it passes through some dict or cell that does.
void deallocate(PyObject* self) {
  auto& compiled = *reinterpret_cast<Compiled*>(self);
  PyObject_GC_UnTrack(self);
  if (compiled.weak_references != nullptr) PyObject_ClearWeakRefs(self);
  if (compiled.lender == nullptr) delete compiled.function;
  Py_XDECREF(compiled.lender);
  Py_XDECREF(compiled.wrapped);
  Py_XDECREF(compiled.dict);
  PyObject_GC_Del(self);
  Py_DECREF(compiled_type);
}

object allocate(handle wrapped) {
  object self = steal(PyType_GenericAlloc(compiled_type, 0));
  unpack(self).vectorcall = vectorcall;
  unpack(self).wrapped = wrapped.inc_ref().ptr();
  return self;
}

/// Compiles another callable, with the options, the counters and the limit of `lender`.
object share_compiled(handle lender, handle wrapped) {
  Function* const function = unpack(lender).function;
  object self = allocate(wrapped);
  unpack(self).function = function;
  unpack(self).lender = lender.inc_ref().ptr();
  return self;
}

object make_compiled(const object& wrapped, std::string name, std::string home,
                     std::vector<std::string> argument_names, bool fullgraph, bool dynamic,
                     size_t trace_limit, int64_t bucket_bytes, bool zero_padding) {
  auto function = std::make_unique<Function>(Function::Options{
      {std::move(name), std::move(home), fullgraph, trace_limit, bucket_bytes, zero_padding},
      std::move(argument_names),
      dynamic});
  object self = allocate(wrapped);
  unpack(self).function = function.release();
  return self;
}

}  // namespace

object unwrap_compiled(PythonState& state, handle callee) {
  return type_of(callee) == compiled_type
             ? read_field(state, callee, offsetof(Compiled, wrapped), "__wrapped__")
             : object();
}

void define_compiled_function(py::module_& module) {
  static std::array members = {
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(Compiled, vectorcall), READONLY},
      PyMemberDef{"__dictoffset__", T_PYSSIZET, offsetof(Compiled, dict), READONLY},
      PyMemberDef{"__weaklistoffset__", T_PYSSIZET, offsetof(Compiled, weak_references), READONLY},
      PyMemberDef{}};
  static std::array properties = {
      PyGetSetDef{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict}, PyGetSetDef{}};
  static std::array methods = {PyMethodDef{"__reduce__", reduce, METH_NOARGS}, PyMethodDef{}};
  static std::array slots = {PyType_Slot{Py_tp_methods, methods.data()},
                             PyType_Slot{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                             PyType_Slot{Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                             PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                             PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                             PyType_Slot{Py_tp_members, members.data()},
                             PyType_Slot{Py_tp_getset, properties.data()},
                             PyType_Slot{}};
  static PyType_Spec spec = {"pliant._C.CompiledFunction", sizeof(Compiled), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots.data()};
  compiled_type = as_type(steal(PyType_FromSpec(&spec)).release());
  module.attr("CompiledFunction") = as_object(compiled_type);
  module.def("compile", make_compiled);
  module.def("share", share_compiled);
  module.def("share_with_parts", [](handle lender, handle method) {
    object self = share_compiled(lender, method);
    unpack(self).vectorcall = call_method;
    return self;
  });
  module.def("stats", [](handle self) { return unpack(self).function->stats(); });
  module.def("save", [](handle self, std::vector<object> callees, std::vector<object> bound,
                        std::vector<std::string> named, std::string writer, std::string path) {
    const SaveRequest request{std::move(callees), std::move(bound), std::move(named),
                              std::move(writer), std::move(path)};
    with_file_errors([&] {
      save(unpack(self).function->driver(), request);
      return py::none();
    });
  });
  module.def("explain", [](handle self) { return to_text(unpack(self).function->report()); });
  module.def("draw", [](handle self) { return to_html(unpack(self).function->report()); });
}

}  // namespace pliant::python
