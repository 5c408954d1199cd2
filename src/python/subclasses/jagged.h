// Where the jagged layer, which is in Python, meets captures and fallbacks. The layer works on
// proxies that hold dense tensors, so nothing else knows about nested ones.
#pragma once

#include "python/observer/model.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

const TensorKind& jagged_kind();

/// The functions that the layer calls, and what a capture does in their place.
void define_jagged(py::module_& module);
void add_jagged_models(Models& models);

}  // namespace pliant::python
