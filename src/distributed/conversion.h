#pragma once

#include "capture/record/recorder.h"
#include "runtime/autograd/tape.h"

namespace pliant::distributed {

/// A step between plain and sharded tensors, or from one sharding to another.
struct Conversion {
  using Function = std::function<at::Tensor(const at::Tensor&)>;
  Function forward, backward;  // on traced tensors, below autograd
  runtime::Tape::Conversion on_tape;
};

at::Tensor convert(capture::Recorder& recorder, const at::Tensor& x, const Conversion& conversion);

}  // namespace pliant::distributed
