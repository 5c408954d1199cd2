#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Takes an op with `out` arguments as the op without them, and then a copy into each. That fuses,
/// and fixes no size. Declines where the two could differ.
Stack call_with_out(OpCall& call);

}  // namespace pliant::capture
