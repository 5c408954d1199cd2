// C code reads objects unobserved. So all that it could look at is guarded before it runs.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// How much of a value some C code is about to look at.
enum class Depth : uint8_t {
  Top,    // a container's items, but not into them
  Data,   // every level, as arguments to a tensor op
  Equal,  // every level, and which of the objects are one, as comparing and looking up do
  All,    // every level, and the address of each object, as `repr` and `hash` do
};

/// Guards all of a container, and puts stand-ins into its copy. From then on anything may be done
/// to it.
void open_container(PythonState& state, handle container);

/// Opens containers to this depth. Refuses an object whose state cannot be guarded.
void expose(PythonState& state, handle value, Depth depth);

void guard_length(PythonState& state, handle container, bool only_emptiness);

}  // namespace pliant::python
