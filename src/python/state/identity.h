// Guards on which object a value is, where the program could tell it from one like it.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// Guards that an object is this very one.
void identify(PythonState& state, handle value);
/// Likewise for the object behind a symbolic number or a tuple, which it returns.
handle identify_behind(PythonState& state, handle stand_in);
/// Guards that no other source leads to the same object.
void guard_distinct(PythonState& state, handle value);
/// Guards which of the objects that are read are this one, in the cheaper of those two ways.
void tell_apart(PythonState& state, handle value);

/// Whether the objects behind two values are one, under a guard.
bool guard_is(PythonState& state, handle a, handle b);
/// Guards whether an input is a Tensor or a Parameter.
void guard_class(PythonState& state, handle traced);

/// Adds the guards that `guard_distinct` has asked for, which must come last.
void seal(PythonState& state);

}  // namespace pliant::python
