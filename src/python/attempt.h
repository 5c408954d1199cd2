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
  /// Whether the function's free variables are to be treated as arguments are.
  bool is_piece = false;
};

/// What a capture has found out besides its outcome.
struct Findings {
  /// If it has run an operator that may have changed some sources since they were read: those, as
  /// they were.
  std::vector<object> values;
  py::list failed_in;  // as in Observer
};

/// Leaves no trace of the call in Python or in torch. Throws only what a signal handler raises, or
/// a bad mark.
driver::Captured capture_call(const Invocation& call, const CaptureSettings& settings,
                              Findings& findings);

}  // namespace pliant::python
