// Ops that are taken above autograd, because torch's own way of taking them apart, or of
// differentiating them, would ask whether some size is 0 or 1.
#pragma once

#include "capture/call.h"

namespace pliant::capture {

/// Runs the op: by a handler of ours if it has one, else by passing it on with these keys.
Stack call_whole(Call& call, c10::DispatchKeySet keys);

/// A handler throws Decline to leave the op to torch. They are keyed as rules are.
using Handler = std::function<Stack(Call&)>;
struct Handlers {
  std::unordered_map<std::string, Handler> pure, in_place;
};
void add_shape_handlers(Handlers& handlers);
void add_composite_handlers(Handlers& handlers);

/// Records the op as one library call, though torch could take it apart.
Stack library_call(Call& call);

// In matmul.cpp.
at::Tensor matmul(Recorder& recorder, const at::Tensor& a, const at::Tensor& b);
/// `matmul(a, b) + bias`, where the bias may broadcast to the product but not beyond it.
at::Tensor matmul_add(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& bias);

}  // namespace pliant::capture
