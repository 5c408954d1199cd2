#pragma once

#include "format/model.h"
#include "python/values/objects.h"

namespace pliant::python {

/// Nothing unless it is None, or a bool, an int of 64 bits, a float or a string, NumPy's included.
std::optional<format::Literal> literal_of(handle value);
object from_literal(const format::Literal& literal);

/// Any bytes, such as a path's, come back as they were given.
inline py::str decoded(const std::string& text) {
  return {steal(PyUnicode_DecodeFSDefaultAndSize(text.data(), std::ssize(text)))};
}

}  // namespace pliant::python
