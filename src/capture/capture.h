// One capture, as a front end sees it: make a Capture, add the inputs, run the program on what they
// give, and call `finish`.
#pragma once

#include "capture/autograd/autograd.h"
#include "capture/dispatch_hook.h"

namespace pliant::capture {

/// While it lives, the ops of this thread are recorded. Its end rolls back their effects.
class Capture {
 public:
  Capture(const Frontend& frontend, Assumptions assumptions);

  Recorder& recorder() { return recorder_; }

 private:
  DispatchHook hook_;
  std::unique_ptr<Distribution> distribution_;
  Autograd autograd_;
  Recorder recorder_;  // last, so that no op is recorded while the others are destroyed
};

/// Returns the traced tensor that stands for a real one, with a history that leads to the real
/// one's.
at::Tensor add_input(Recorder& recorder, const at::Tensor& real, const std::string& name,
                     std::span<const DimensionSpec> dims);

/// Adds an input of a subclass that wraps other tensors, with sizes but no data and no history.
at::Tensor add_wrapper_input(Recorder& recorder, const at::Tensor& real, const std::string& name,
                             std::span<const DimensionSpec> dims,
                             std::shared_ptr<const Wrapping> wrapping);

/// Adds a DTensor input: global sizes and a `grad_fn`, but no data. Its local shard must be the
/// next input, and then `Traced::make_sharded` ties the two.
at::Tensor add_sharded_input(Recorder& recorder, const at::Tensor& real, const at::Tensor& local,
                             const std::string& name, std::span<const DimensionSpec> dims);

}  // namespace pliant::capture
