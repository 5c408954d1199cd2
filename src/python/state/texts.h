// Strings made from tensors and symbolic numbers. Such a string has the characters of the call
// being captured, and remembers how it was made, so that each later call can make its own. Only
// looking into it costs a guard.
#pragma once

#include "python/values/objects.h"

namespace pliant::python {

struct PythonState;

/// The function and the arguments that make a value anew after each run, or null.
handle maker_of(handle value);
bool is_text(handle value);
/// A text as an exact `str`, with no guard.
object characters_of(handle text);

/// The `id` of an object that the call has made. If it outlives the call, each run gives the `id`
/// of the object that it has made itself.
object make_address(PythonState& state, handle value);
bool is_address(handle value);

/// Guards all that a text was made from. Anything else is left alone.
void fix_text(handle value);

/// A copy that later changes in the call do not reach, and that `Effects` rebuilds into something
/// which prints as the value does now. Null if printing it would run the program's own code.
object snapshot(PythonState& state, handle value);

/// `function(*operands)`, which gives a string, as a text. Null if it is the same in every call, or
/// if an operand has no snapshot.
object make_text(PythonState& state, handle function, const py::tuple& operands);

}  // namespace pliant::python
