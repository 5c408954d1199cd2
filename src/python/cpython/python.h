// CPython, pybind11 and torch's Python bindings. It is precompiled.
#pragma once

// IWYU pragma: begin_exports
#include <Python.h>
#include <structmember.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include "aten/torch.h"
// IWYU pragma: end_exports

namespace pliant::python {

using py::handle;
using py::object;

/// Takes over a new reference, or throws the error that a null stands for.
inline object steal(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<object>(result);
}

inline object borrow(handle value) { return py::reinterpret_borrow<object>(value); }

inline PyObject* address(handle value) { return value.ptr(); }

inline void check(int status) {
  if (status < 0) throw py::error_already_set();
}

inline object call_plainly(handle callee, const py::tuple& arguments, const py::dict& keywords) {
  return steal(
      PyObject_Call(callee.ptr(), arguments.ptr(), keywords.empty() ? nullptr : keywords.ptr()));
}

inline PyTypeObject* type_of(handle value) { return Py_TYPE(value.ptr()); }
inline PyTypeObject* as_type(handle value) { return reinterpret_cast<PyTypeObject*>(value.ptr()); }
inline handle as_object(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }
inline bool is_a(handle value, PyTypeObject* type) {
  return PyType_IsSubtype(type_of(value), type) != 0;
}

/// The object in a field of another, which may be null.
inline PyObject*& field_at(handle owner, Py_ssize_t offset) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(owner.ptr()) + offset);
}

/// Looks up `module.attribute`, and keeps it for good.
inline handle import_name(const char* module, const char* attribute) {
  return object(py::module_::import(module).attr(attribute)).release();
}

}  // namespace pliant::python
