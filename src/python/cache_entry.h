// One trace of a function: when it applies, and what to do then.
#pragma once

#include "aten/mode.h"
#include "python/effects/effects.h"
#include "python/state/tensor_kind.h"
#include "runtime/branches.h"

namespace pliant::python {

struct CacheEntry {
  std::string home;  // the function's file and line
  aten::Mode mode;
  size_t positional = 0;
  object keywords;  // their names, or null
  Guards guards;
  InputSources inputs;
  std::optional<runtime::Executable> executable;
  Effects effects;
  std::optional<int> first_after_operator;  // as in SourceTable
  bool keeps_gil = false;  // so that two threads do not take the same item out of a container
  /// If not empty, why calls that match must run eagerly. The executable then only checks sizes.
  std::string refusal;
  bool has_started = false;  // as in Captured
  std::vector<TensorKind::Expiry> expiries;
  /// Why the entries before it did not serve.
  std::string cause;
  runtime::Branches branches;
  int64_t serial = 0;         // later captures have greater ones
  mutable int64_t calls = 0;  // that it has matched

  struct Mismatch {
    enum class Phase : uint8_t { Mode, Signature, Guard, Plan };
    Phase phase;
    int guard = -1;
    std::optional<runtime::Miss> miss;
    bool is_spent = false;    // no later call can match either
    bool has_worked = false;  // the plan ran in vain, and there are findings
    std::string why;
  };

  /// Serves the call, or says why not: in words if it `explains`, or if it expects an error.
  std::optional<Mismatch> run(const Invocation& call, const aten::Mode& current, handle read_marks,
                              bool explains, object& result,
                              std::optional<runtime::Findings>& findings) const;
  /// As `run`, with these values of the sources, on which no guard is tested.
  std::optional<Mismatch> run_on(Values& values, const Invocation& call, handle read_marks,
                                 bool explains, object& result,
                                 std::optional<runtime::Findings>& findings) const;

 private:
  std::optional<Mismatch> match(const Invocation& call, const aten::Mode& current, bool explains,
                                Values& values) const;
  [[nodiscard]] bool is_state_intact(const Invocation& call, const Values& before) const;
  [[nodiscard]] std::string describe_miss(const runtime::Miss& miss, runtime::Inputs inputs,
                                          const runtime::Frame& frame) const;
};

}  // namespace pliant::python
