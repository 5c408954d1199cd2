// Any subclass of Tensor. The program gets a traced tensor of that class, so torch calls its
// `__torch_function__` and `__torch_dispatch__` as in eager, and the observer follows them.
#pragma once

#include "python/observer/model.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

/// It matches every subclass but Parameter, so it comes after the other kinds.
const TensorKind& general_kind();

void add_subclass_models(Models& models);

}  // namespace pliant::python
