// What a trace assumes about a class that is written in Python.
#pragma once

#include "python/values/objects.h"

namespace pliant::python {

/// A class's version tag changes with any of its attributes, even a counter that no call reads.
/// This tells whether the class is still the same in all that a trace depends on: its bases, its
/// special names, its methods and descriptors, and the data that the trace has read from it. It
/// does not keep the class alive.
class ClassSnapshot {
 public:
  explicit ClassSnapshot(PyTypeObject* type);

  /// Notes that the trace depends on this attribute, or on its absence.
  void rely_on(handle name);
  [[nodiscard]] bool matches(PyTypeObject* type);

 private:
  struct Read {
    object name;
    PyObject* value;
  };

  object type_;  // a weak reference
  std::vector<PyObject*> behaviour_;
  std::vector<Read> reads_;
  std::vector<object> constants_;  // among those, so that no others can take their addresses
  int64_t judged_tag_ = kNoTag;
  bool verdict_ = false;
};

/// Whether the interpreter would run C code for this special method that may reach past the
/// instance's own contents, as in `__getitem__ = object.__getattribute__`.
bool is_foreign_method(handle method);

/// The special methods that instructions and builtins call without a lookup that can be observed.
const std::vector<handle>& operator_names();

}  // namespace pliant::python
