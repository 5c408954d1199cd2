#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// `max_pool2d`, whose example has run. Torch would take it apart into an op that also has indices.
void record_max_pool(OpCall& call);

/// The first result of `batch_norm` or `native_batch_norm`, likewise. It declines to train.
void record_batch_norm(OpCall& call);

}  // namespace pliant::capture
