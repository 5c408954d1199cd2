#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Whether it is one of torch's functional collectives, or the wait for one.
bool is_collective(const c10::OperatorHandle& op);

/// Records it above autograd, since torch has its derivative in Python.
Stack call_collective(OpCall& call);

}  // namespace pliant::capture
