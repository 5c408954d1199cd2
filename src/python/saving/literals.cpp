#include "python/saving/literals.h"

namespace pliant::python {

std::optional<format::Literal> literal_of(handle value) {
  PyObject* const raw = value.ptr();
  if (value.is_none()) return format::Literal();
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyUnicode_CheckExact(raw))
    return steal(PyUnicode_AsEncodedString(raw, "utf-8", "surrogatepass")).cast<std::string>();
  if (is_numpy_scalar(type_of(value))) return literal_of(value.attr("item")());
  if (!PyLong_CheckExact(raw)) return std::nullopt;
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(raw, &overflow);
  return overflow == 0 ? std::optional(number) : std::nullopt;
}

object from_literal(const format::Literal& literal) {
  return std::visit(ir::Overloaded{[](std::monostate) -> object { return py::none(); },
                                   [](const std::string& text) {
                                     return steal(PyUnicode_DecodeUTF8(
                                         text.data(), std::ssize(text), "surrogatepass"));
                                   },
                                   [](const auto& value) { return py::cast(value); }},
                    literal);
}

}  // namespace pliant::python
