// Ops that pick a memory format by their operands' strides, those of size-1 dimensions included.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Adds the guards under which torch suggests the same format for the tensor as for its example.
/// Returns whether a dimension of size 1 can have a say in that.
bool guard_memory_format(const Traced& tensor);

/// For each operand of a library call, the order that its size-1 dimensions must be given before
/// the call (`aten::order_unit_strides`), or an empty one where that does not matter.
std::vector<ir::Order> operand_orders(const OpCall& call, const Tensors& operands);

}  // namespace pliant::capture
