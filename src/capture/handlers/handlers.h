// Ops that are taken above autograd, because torch's own way of taking them apart, or of
// differentiating them, would ask whether some size is 0 or 1.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Runs the op: by a handler of ours if it has one, else by passing it on with these keys.
Stack call_whole(OpCall& call, c10::DispatchKeySet keys);

/// A handler throws Decline to leave the op to torch. They are keyed as rules are.
using Handler = std::function<Stack(OpCall&)>;
struct Handlers {
  std::unordered_map<std::string, Handler> pure, in_place;
  /// These give the result of an op a history of our own, after torch has run it.
  std::unordered_map<std::string, std::function<void(OpCall&, const at::Tensor&)>> derivatives;
};
void add_shape_handlers(Handlers& handlers);
void add_composite_handlers(Handlers& handlers);
void add_attention_handlers(Handlers& handlers);
void add_subclass_handlers(Handlers& handlers);

/// Records the op as one library call, though torch could take it apart. Declines under autocast,
/// which may cast the parts.
Stack library_call(OpCall& call);
/// The same, for an op none of whose parts autocast casts.
Stack uncast_library_call(OpCall& call);

/// To be saved for the backward where eager saves a copy, so that the tensor may be written since.
at::Tensor saved_copy(const at::Tensor& tensor);

}  // namespace pliant::capture
