#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// A traced tensor for the values that a real one has now, as those of `torch.tensor([1, 2])`.
at::Tensor record_constant(Recorder& recorder, const at::Tensor& real);

}  // namespace pliant::capture
