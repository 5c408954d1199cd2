// Where the distributed layer, which is in Python and is loaded when a program needs it, meets
// captures and calls.
#pragma once

#include "python/observer/model.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

const TensorKind& dtensor_kind();
/// Torch's AsyncCollectiveTensor, which passes for the plain tensor that it awaits.
const TensorKind& awaited_kind();

/// The functions that the layer calls, and what a capture does in their place.
void define_distributed(py::module_& module);
void add_distributed_models(Models& models);

}  // namespace pliant::python
