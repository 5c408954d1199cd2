#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// `max_pool2d`, whose example has run. Torch would take it apart into an op that also has indices.
void record_max_pool(OpCall& call);

}  // namespace pliant::capture
