// What the derivatives of pliant's operators share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "aten/torch.h"

namespace pliant::ops {

template <class... Arguments>
Tensors call(const char* name, const Arguments&... arguments) {
  Stack stack = {arguments...};
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  Tensors results;
  for (const c10::IValue& value : stack) results.push_back(value.toTensor());
  return results;
}

template <class... Arguments>
Tensors call_below(const char* name, const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return call(name, arguments...);
}

/// The gradients of a function's operands, with a history. Each counts once, even if one operand
/// was made from another.
Tensors differentiate(const std::function<at::Tensor(const Tensors&)>& function, Tensors operands,
                      const at::Tensor& gradient);

}  // namespace pliant::ops
