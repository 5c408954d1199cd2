// Lazy set-up under a lock, as in
//
//     if not self.ready:
//         with lock:
//             if not self.ready: ...; self.ready = True
//
// A capture does not take the lock. Its trace holds it for a whole run, from the guards to the
// effects, which harms no other thread because the flag lets that happen only once.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// What a `with` is to enter in place of this value, or null if it is no lock from outside. Leaving
/// that refuses the capture unless the block was such a set-up.
object stand_in_for_lock(PythonState& state, handle value);
void leave_lock(PythonState& state, int sources_before);

}  // namespace pliant::python
