// The Python object behind `pliant.compile`.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// Adds its class to the module, with the functions that make and read one.
void define_compiled_function(py::module_& module);

/// The function that a compiled one wraps, or null for anything else.
object unwrap_compiled(PythonState& state, handle callee);

}  // namespace pliant::python
