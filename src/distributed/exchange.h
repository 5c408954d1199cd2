// The one queue through which plans, captures and fallbacks communicate, so that ranks agree
// however each of them serves a call. It is the library's transaction::Communicator.
//
// Collectives queue in program order. To send them, the ranks of a group tell each other how many
// they have queued, and merge as many as the one with the fewest has. A journal keeps the results
// until the call is over, so that a second attempt sends nothing a second time.
#pragma once

#include "distributed/wire.h"

namespace pliant::distributed {

/// Posts a collective, and waits for its result.
at::Tensor exchange(Collective what, Group group, at::Tensor input, at::IntArrayRef splits,
                    Timeout timeout = kGroupTimeout);

/// Whether this thread is in a call, so that torch's own collectives must come through here.
bool is_open();

/// To be called before communication that the queue cannot do. Throws if it might be repeated.
void make_way(const std::string& name);

}  // namespace pliant::distributed
