// Each of these guards one read, and returns the stand-in. For an object born in the call, or a
// place written in it, they return the value itself. Null means absent. A private copy holds the
// stand-in from then on.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

object read_item(PythonState& state, handle dict, handle key);
object read_element(PythonState& state, handle list, Py_ssize_t index);
object read_field(PythonState& state, handle owner, Py_ssize_t offset, const std::string& name,
                  bool is_variable = false);
/// An object's `__dict__`.
object read_attributes(PythonState& state, handle owner);
object read_class_attribute(PythonState& state, PyTypeObject* type, handle name);
object read_context(PythonState& state, handle variable, bool has_default);
/// What a C function returns for these arguments. The guard calls it again.
object read_query(PythonState& state, handle function, const py::tuple& arguments,
                  handle subject = {});
/// Likewise, for the real tensor behind an input.
object read_of_real_tensor(PythonState& state, handle traced, handle function,
                           const std::string& suffix);
/// The result that a `functools.lru_cache` has for this key.
object read_cached_result(PythonState& state, handle function, handle key, const std::string& name);
/// A value that the caller has found at a position of a known object.
object read_position(PythonState& state, Known& known, Source::Route route, Py_ssize_t index,
                     handle value, const std::string& name);

/// Guards the code, globals, closure and defaults of a function. Returns those of its default
/// arguments that have a stand-in, each followed by that.
const std::vector<object>& read_function(PythonState& state, handle function);

/// Guards that a class has the attribute that it has now, or none, without reading it.
void rely_on(PythonState& state, PyTypeObject* type, handle name);

}  // namespace pliant::python
