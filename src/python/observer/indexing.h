// Indices of tensors, in the forms that torch takes without fixing a symbolic number.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// Each number that stays symbolic is a node of the graph, and so is each of its neighbours.
constexpr int64_t kMostStacked = 256;

/// A tensor of nested lists of numbers, which may be symbolic.
object stack_numbers(handle data, at::ScalarType dtype);

/// Torch's indexing fixes a symbolic integer, also in a list, and a slice's bound that is a tensor.
/// It keeps each symbolic in the other form, which this gives the key on top of the frame's stack.
void keep_index_symbolic(PythonState& state, Frame frame);

/// Whether `x[key] = value` indexes by tensors alone, and the value has no dimension to spare.
bool is_plain_index_put(handle x, handle key, handle value);

}  // namespace pliant::python
