// NumPy's arrays, as a kind of tensor. The program gets a proxy around a traced tensor, and each
// call of NumPy becomes a step of the plan. pliant/_numpy has the rest.
#pragma once

#include "python/observer/model.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

const TensorKind& array_kind();

void add_array_models(Models& models);

}  // namespace pliant::python
