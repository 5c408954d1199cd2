// The models of Python's and torch's C functions. Each file here has a table of them.
#pragma once

#include "python/observer/model.h"

namespace pliant::python {

void add_builtin_models(Models& models);
void add_output_models(Models& models);
void add_torch_models(Models& models);
void add_tensor_data_models(Models& models);  // these three build on torch's
void add_parameter_models(Models& models);
void add_warning_models(Models& models);
void add_autograd_models(Models& models);
void add_random_models(Models& models);
void add_transform_models(Models& models);
void add_override_models(Models& models);  // last, since it wraps some of the others

/// If the frame is Python's way of showing a warning of torch's C++, has it issued after each run.
bool defer_warning_of_op(Observer& observer, Frame frame);

}  // namespace pliant::python
