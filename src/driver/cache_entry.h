#pragma once

#include "aten/mode.h"
#include "runtime/branches.h"
#include "runtime/executable.h"

namespace pliant::driver {

/// What one capture has left: a trace, or a refusal. A front end adds its guards, and how it finds
/// the inputs and makes the results.
struct CacheEntry {
  virtual ~CacheEntry() = default;

  aten::Mode mode;
  std::optional<runtime::Executable> executable;
  runtime::Branches branches;
  /// If not empty, why calls that match must run eagerly. The executable then only checks sizes.
  std::string refusal;
  bool has_started = false;   // as in Captured
  std::string cause;          // why the entries before it did not serve
  int64_t serial = 0;         // later captures have greater ones
  mutable int64_t calls = 0;  // that it has matched

  [[nodiscard]] bool is_trace() const { return refusal.empty(); }
  [[nodiscard]] bool does_work() const {
    if (!executable) return false;
    const plan::Plan& plan = executable->forward().executor.plan();
    return plan.kernels + plan.library_calls > 0;
  }
  /// Whether no call can match any more, if that is known without a call. It must be quick.
  [[nodiscard]] virtual bool is_spent() const { return false; }
};

using EntryPtr = std::shared_ptr<const CacheEntry>;

/// Why an entry does not serve a call.
struct Mismatch {
  enum class Phase : uint8_t { Mode, Signature, Guard, Plan };
  Phase phase;
  int guard = -1;
  std::optional<runtime::Miss> miss;
  bool is_spent = false;    // no later call can match either
  bool has_worked = false;  // the plan ran in vain, and there are findings
  std::string why;          // given if the lookup explains, or if an error is expected
};

/// What the entries that one search tries have in common.
struct Lookup {
  bool explains = false;
  std::optional<runtime::Findings> findings;

  /// Notes what a plan had computed when it missed. The caller adds the words.
  Mismatch missed(const CacheEntry& entry, const runtime::Miss& miss, const runtime::Frame& frame) {
    if (!findings) findings.emplace();
    return {.phase = Mismatch::Phase::Plan,
            .miss = miss,
            .has_worked = entry.branches.learn(miss, frame, *findings)};
  }
};

}  // namespace pliant::driver
