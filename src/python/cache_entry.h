// What a Python function's trace needs besides its plan: guards, inputs and effects.
#pragma once

#include "driver/cache_entry.h"
#include "python/effects/effects.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

struct CacheEntry final : driver::CacheEntry {
  /// It matches calls with this one's signature.
  CacheEntry(std::string home, const Invocation& call)
      : home(std::move(home)), positional(call.positional), keywords(borrow(call.keywords)) {}

  std::string home;  // the function's file and line
  size_t positional;
  object keywords;  // their names, or null
  Guards guards;
  std::vector<TensorKind::Expiry> expiries;
  InputSources inputs;
  Effects effects;
  std::optional<int> first_after_operator;  // as in SourceTable
  Questions asked;
  object lock;             // as in PythonState
  bool keeps_gil = false;  // so that two threads do not take the same item, or draw the same number

  /// Serves the call, or says why not.
  std::optional<driver::Mismatch> run(const Invocation& call, driver::Lookup& lookup,
                                      object& result) const;
  /// As `run`, with these values of the sources, on which no guard is tested.
  std::optional<driver::Mismatch> run_on(Values& values, const Invocation& call,
                                         driver::Lookup& lookup, object& result) const;

 private:
  std::optional<driver::Mismatch> match(const Invocation& call, bool explains,
                                        Values& values) const;
  [[nodiscard]] bool is_state_intact(const Invocation& call, const Values& before) const;
  [[nodiscard]] std::string describe_miss(const runtime::Miss& miss, runtime::Inputs tensors,
                                          const runtime::Frame& frame) const;
};

}  // namespace pliant::python
