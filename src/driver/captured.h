#pragma once

#include "capture/record/assumptions.h"
#include "driver/cache_entry.h"

namespace pliant::driver {

/// What has come of capturing a call.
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
  /// With the front end's own part filled in. Null if the failure says nothing about other calls.
  std::shared_ptr<CacheEntry> entry;
  std::optional<runtime::Trace> trace;
  int attempts = 0;
  bool has_started = false;  // the cause is in the function, and not in its arguments or the mode
};

/// `file:line: text`, or the text alone where a front end has no lines.
inline std::string located(const std::string& where, const std::string& text) {
  return where.empty() ? text : where + ": " + text;
}

/// Calls `attempt` until it throws no Retry, with one assumption fewer each time.
inline Captured with_retries(const std::string& where,
                             const std::function<Captured(capture::Assumptions)>& attempt) {
  capture::Assumptions assumptions;
  for (int attempts = 1;; ++attempts) {
    try {
      Captured captured = attempt(assumptions);
      captured.attempts = attempts;
      return captured;
    } catch (const capture::Retry& retry) {
      if (!std::exchange(assumptions.*retry.refuted, false))
        return {.outcome = Captured::Outcome::Refused,
                .reason = located(where, "its aliasing cannot be followed"),
                .attempts = attempts};
    }
  }
}

}  // namespace pliant::driver
