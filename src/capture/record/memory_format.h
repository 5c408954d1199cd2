// Ops that pick a memory format by their operands' strides, those of size-1 dimensions included.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// Adds the guards under which torch suggests the same format for the tensor as for its example.
/// Returns whether a dimension of size 1 can have a say in that.
bool guard_memory_format(const Traced& tensor);

}  // namespace pliant::capture
