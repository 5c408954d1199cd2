// Derivatives that capture supplies itself, where torch's formula would fix or guess a size.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// From the gradients of the outputs and the saved tensors, to the gradients of the inputs.
using Formula = std::function<Tensors(const Tensors& gradients, const Tensors& saved,
                                      const std::vector<bool>& wanted)>;

/// Whether autograd would record an op on this tensor now.
bool needs_gradient(const at::Tensor& tensor);

/// Gives the outputs a backward, if any input needs a gradient.
void differentiate(const Tensors& inputs, const Tensors& outputs, const Tensors& saved,
                   Formula formula);

/// Broadcasts, whichever sizes are 1 at run time. The derivative sums to match.
at::Tensor broadcast_to(Recorder& recorder, const at::Tensor& tensor, const Sizes& sizes);

/// Differentiates a library call by calling it again, under autograd, inside the backward. Its
/// kernel does not run again, unless torch takes it apart. A custom operator keeps its own node.
void differentiate_by_rerun(const OpCall& call, const Tensors& outputs);

}  // namespace pliant::capture
