#include "python/guards/classes.h"

namespace pliant::python {
namespace {

bool is_special(handle name) {
  if (!PyUnicode_Check(name.ptr())) return true;
  // Python adds these two by itself, when an instance is first copied or the class is inspected.
  const auto is = [&](const char* text) {
    return PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0;
  };
  return PyUnicode_GET_LENGTH(name.ptr()) > 4 && PyUnicode_READ_CHAR(name.ptr(), 0) == '_' &&
         PyUnicode_READ_CHAR(name.ptr(), 1) == '_' && !is("__slotnames__") &&
         !is("__annotations__");
}

/// The objects that C code may look up in a class unobserved.
std::vector<PyObject*> behaviour_of(PyTypeObject* type) {
  std::vector<PyObject*> parts;
  for (const object& base : keys_of(type->tp_mro)) {
    parts.push_back(base.ptr());
    if (!is_mutable(as_type(base))) continue;
    const auto* heap_type = reinterpret_cast<PyHeapTypeObject*>(base.ptr());
    parts.insert(parts.end(), {heap_type->ht_name, heap_type->ht_qualname});
    for (const auto& [name, value] : py::dict(borrow(own_attributes(as_type(base))))) {
      PyTypeObject* kind = type_of(value);
      if (is_special(name) || kind->tp_descr_get != nullptr || kind->tp_descr_set != nullptr ||
          kind->tp_call != nullptr)
        parts.insert(parts.end(), {name.ptr(), value.ptr(), as_object(kind).ptr()});
    }
  }
  return parts;
}

}  // namespace

ClassSnapshot::ClassSnapshot(PyTypeObject* type)
    : type_(steal(PyWeakref_NewRef(as_object(type).ptr(), nullptr))),
      behaviour_(behaviour_of(type)) {
  for (PyObject* part : behaviour_) {
    if (PyUnicode_CheckExact(part) || (!PyFunction_Check(part) && is_constant(part)))
      constants_.push_back(borrow(part));
  }
}

void ClassSnapshot::rely_on(handle name) {
  const handle value = lookup(as_type(referent_of(type_)), name);
  const auto is_noted = [&](const Read& read) {
    return read.name.is(name) && read.value == value.ptr();
  };
  if (std::ranges::any_of(reads_, is_noted)) return;
  reads_.push_back({borrow(name), value.ptr()});
  if (value && is_constant(value)) constants_.push_back(borrow(value));
}

bool ClassSnapshot::matches(PyTypeObject* type) {
  if (as_type(referent_of(type_)) != type) return false;
  const int64_t tag = assign_tag(type);
  if (tag != kNoTag && tag == judged_tag_) return verdict_;
  const auto is_unchanged = [&](const Read& read) {
    return lookup(type, read.name).ptr() == read.value;
  };
  judged_tag_ = tag;
  return verdict_ = std::ranges::all_of(reads_, is_unchanged) && behaviour_of(type) == behaviour_;
}

bool is_foreign_method(handle method) {
  static const handle partial_method = import_name("functools", "partialmethod");
  if (!method || method.is_none() || PyFunction_Check(method.ptr())) return false;
  if (Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type) ||
      Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) {
    return std::string(py::str(PyDescr_NAME(method.ptr()))).find("attr") != std::string::npos;
  }
  if (is_a(method, &PyStaticMethod_Type) || is_a(method, &PyClassMethod_Type))
    return !PyFunction_Check(object(method.attr("__func__")).ptr());
  if (is_a(method, as_type(partial_method)))
    return !PyFunction_Check(object(method.attr("func")).ptr());
  return native_base(type_of(method)) != &PyBaseObject_Type;
}

const std::vector<handle>& operator_names() {
  static const std::vector<handle> names = [] {
    std::vector<handle> all;
    const auto add = [&](const char* prefix, const char* name) {
      all.emplace_back(PyUnicode_InternFromString(c10::str("__", prefix, name, "__").c_str()));
    };
    for (const char* name :
         {"getitem", "setitem",  "delitem", "missing", "contains", "len",   "length_hint", "iter",
          "next",    "reversed", "bool",    "hash",    "repr",     "str",   "format",      "bytes",
          "eq",      "ne",       "lt",      "le",      "gt",       "ge",    "neg",         "pos",
          "abs",     "invert",   "int",     "float",   "complex",  "index", "round",       "floor",
          "ceil",    "trunc",    "enter",   "exit",    "get",      "set",   "delete"})
      add("", name);
    for (const char* name : {"add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod",
                             "pow", "lshift", "rshift", "and", "or", "xor"}) {
      for (const char* prefix : {"", "r", "i"}) add(prefix, name);
    }
    return all;
  }();
  return names;
}

}  // namespace pliant::python
