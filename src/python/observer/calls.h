// Works out what a callable really is, down to Python code or a C function with a model.
#pragma once

#include "python/observer/observer.h"

namespace pliant::python {

/// Calls anything, following what it does.
object follow_call(Observer& observer, handle callee, const py::tuple& arguments,
                   const py::dict& keywords);

/// A callable that does `follow_call`. If C code is to receive its result, that is exposed.
object intercept(handle callee, bool exposes_result);

/// What a capture runs in place of one of torch's Python functions, or null.
handle shim_for(const Observer& observer, handle callee);

}  // namespace pliant::python
