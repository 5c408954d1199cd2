// One capture of a call, from running its Python to rolling it back.
#pragma once

#include "python/cache_entry.h"

namespace pliant::python {

struct CaptureSettings {
  PythonState::Settings state;
  const std::vector<std::string>& argument_names;
  std::string function_name;
  std::string home;
  handle mark_error;
};

struct Captured {
  enum class Outcome : uint8_t {
    Traced,
    Refused,     // the program does something that cannot be captured
    Failed,      // something raised, perhaps only because it was being captured
    WarmUp,      // it can be captured once it has run
    EagerFails,  // an op raised when it was run for real
  };
  Outcome outcome = Outcome::Traced;
  std::string reason;
  /// Lacks its executable. Null if the failure says nothing about other calls.
  std::shared_ptr<CacheEntry> entry;
  std::optional<runtime::Trace> trace;
  int attempts = 0;
  bool has_started = false;  // the cause is in the function, and not in its arguments or the mode
  /// The sources as the capture read them, if it ran an operator that may have changed some since.
  std::vector<object> values;
};

/// Leaves no trace of the call in Python or in torch. Throws only what a signal handler
/// raises, or a bad mark.
Captured capture_call(const Invocation& call, const CaptureSettings& settings);

}  // namespace pliant::python
