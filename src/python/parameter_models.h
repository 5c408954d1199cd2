// Torch's functions with an `int` or `float` parameter that a program often varies. Torch's parser
// would fix a symbolic number there, and so cost a compile for each value.
#pragma once

#include "python/native.h"

namespace pliant::python {

/// Builds on the models of torch's other functions, which must be there already.
void add_parameter_models(Models& models);

}  // namespace pliant::python
