// One capture of a call, from running its Python to rolling it back.
#pragma once

#include "driver/captured.h"
#include "python/cache_entry.h"

namespace pliant::python {

struct CaptureSettings {
  PythonState::Settings state;
  const std::vector<std::string>& argument_names;
  std::string function_name;
  std::string home;
};

/// Leaves no trace of the call in Python or in torch. Throws only what a signal handler raises, or
/// a bad mark. If it has run an operator that may have changed some sources since they were read,
/// `values` gets them as they were.
driver::Captured capture_call(const Invocation& call, const CaptureSettings& settings,
                              std::vector<object>& values);

}  // namespace pliant::python
