// A backward is traced on gradients that mean nothing, so a large result need not be computed.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// Whether an op on this example is worth sparing just now.
bool can_spare(Recorder& recorder, const at::Tensor& operand);

/// Contiguous zeros on the CPU, which take no memory until they are written.
at::Tensor idle_example(at::IntArrayRef sizes, at::ScalarType type);

/// As calling the op on these examples, if it is pointwise and can be spared. Returns whether it
/// was.
bool spare_pointwise(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack);

}  // namespace pliant::capture
