// Between the dispatcher's boxed values and the IR's arguments.
#pragma once

#include "aten/torch.h"
#include "ir/callee.h"

namespace pliant::aten {

/// Gives the hole that stands for a defined tensor or a symbolic number.
using MakeHole = std::function<ir::Argument(const c10::IValue&)>;

/// Inside a tuple or a dict, what would need a hole is opaque.
ir::Argument to_argument(const c10::IValue& value, const MakeHole& hole);

/// The value again, with its holes filled. `type` is what the schema gives it.
c10::IValue to_value(const ir::Argument& argument, const c10::Type& type, const Tensors& tensors,
                     at::IntArrayRef numbers);

/// An operator's results, with a hole for each tensor, which `position` numbers.
std::vector<ir::Argument> arrange_results(const Stack& results,
                                          const std::function<size_t(const at::Tensor&)>& position);
/// Those results again.
Stack fill_results(const c10::OperatorHandle& op, std::span<const ir::Argument> results,
                   const Tensors& tensors);

}  // namespace pliant::aten
