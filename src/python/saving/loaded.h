#pragma once

#include "format/file.h"
#include "passes/pipeline.h"
#include "python/cpython/python.h"

namespace pliant::python {

/// Adds `load`, `inspect` and the class of a loaded model. The options must outlive the module.
void define_loading(py::module_& module, const passes::Options& options);

/// Runs the action, and turns the errors of saving and loading into Python's.
object with_file_errors(const std::function<object()>& action);

}  // namespace pliant::python
