#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Records it above autograd, since torch has its derivative in Python.
Stack call_collective(OpCall& call);

}  // namespace pliant::capture
