// Between a real nested tensor and its values. Autograd knows a nested tensor by its own history
// and version counter, and not by those of the dense tensor inside it, so both must be carried
// over.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

handle nested_tensor_class();

/// A view of the values. `values()` gives one too, but takes a hundred times as long, and its
/// backward raises once the nested tensor has been written.
at::Tensor values_of(const at::Tensor& nested);

/// Gives a new nested tensor the history and the version counter of these values, of which it holds
/// a detached alias. It does not become a view.
void take_history(const at::Tensor& nested, const at::Tensor& values);

}  // namespace pliant::python
