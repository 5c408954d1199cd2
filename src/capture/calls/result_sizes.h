// The sizes of a library call's results, where they follow from its arguments.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// For the first few results of a call whose example has run. A size that is known lets later ops
/// fuse, and lets a plan test a condition on it before the call. The plan still verifies it.
std::vector<std::optional<Sizes>> predict_sizes(const OpCall& call);

}  // namespace pliant::capture
