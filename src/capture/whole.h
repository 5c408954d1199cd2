// Ops that are taken above autograd, because torch's own way of taking them apart, or of
// differentiating them, would ask whether some size is 0 or 1.
#pragma once

#include "capture/call.h"

namespace pliant::capture {

/// Runs the op: by a handler of ours if it has one, else by passing it on with these keys.
Stack call_whole(Recorder& recorder, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 Stack arguments);

// In matmul.cpp.
at::Tensor matmul(Recorder& recorder, at::Tensor a, at::Tensor b);
/// `matmul(a, b) + bias`, where the bias may broadcast to the product but not beyond it.
at::Tensor matmul_add(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& bias);

}  // namespace pliant::capture
