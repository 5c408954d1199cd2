// Python's attribute protocol, followed step by step so that each step can be guarded.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// If a read yields the object `real`, the program should see `stand_in` instead.
struct Swap {
  object real;
  object stand_in;
  /// If the call has added or deleted the attribute, the real object would not find the same. This
  /// must then be called in place of the read.
  std::function<object()> detour;

  [[nodiscard]] object apply(const object& value) const {
    return real && value.is(real) ? stand_in : value;
  }
};

/// To be called before `owner.name` is read. With `directly`, the read is by
/// `object.__getattribute__`.
Swap before_attribute_read(PythonState& state, handle owner, handle name, bool directly = false);

/// An object to take the place of an attribute's owner. Reading from it calls the function.
object with_detour(handle owner, std::function<object()> detour);
/// The owner behind such an object. Anything else is returned as it is.
object without_detour(handle value);

/// To be called before `owner.name` is set, or deleted if the value is null. With `directly`, that
/// is by `object.__setattr__`. Returns true if it has done the write, in private, and the owner is
/// to be left alone.
[[nodiscard]] bool write_attribute(PythonState& state, handle owner, handle name, handle value,
                                   bool directly = false);

/// To be called before `case type(...)` is tried. Gives a swap for each value that it would take
/// out.
std::vector<Swap> before_class_pattern(PythonState& state, handle subject, handle type,
                                       size_t positional, handle keywords);

/// To be called before `container[key]` is read.
Swap before_item_read(PythonState& state, handle container, handle key);
void before_item_write(PythonState& state, handle container, handle key, bool deletes);

inline bool is_simple_key(handle key) {
  return PyType_Check(key.ptr()) || (is_constant(key) && !PySlice_Check(key.ptr()));
}

/// Whether one key of this dict can be guarded without the others.
inline bool is_simple_lookup(handle dict, handle key) {
  return (PyDict_CheckExact(dict.ptr()) || PyODict_CheckExact(dict.ptr())) && is_simple_key(key);
}

}  // namespace pliant::python
