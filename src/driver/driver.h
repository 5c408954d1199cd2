// The policy of a call, for Python and C++ alike: look for a trace, capture one, or fall back to
// eager, and count which it was. Each call that falls back raises or warns.
#pragma once

#include "driver/backoff.h"
#include "driver/cache.h"

namespace pliant::driver {

class Driver {
 public:
  /// Several drivers may share a ledger, which must outlive them.
  Driver(Options options, Ledger& ledger) : options_(std::move(options)), ledger_(ledger) {}

  /// When it returns, `call` has its results, from a plan or from an eager run.
  void call(FrontendCall& call);

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const Cache& cache() const { return cache_; }
  /// Why calls of some kind run eagerly with no entry to say so, or null.
  [[nodiscard]] const std::string* unrecorded_fallback() const;
  void reset();

 private:
  /// The captures of one kind of call that have left no entry, and the last of them.
  struct Failures {
    Backoff backoff;
    Fallback last;
    bool eager_raised = false;
  };

  // Finding or making a trace.
  void conclude(FrontendCall& call, const Search& search);
  void call_slowly(FrontendCall& call, const aten::Mode& mode);
  Search search_or_capture(FrontendCall& call, const aten::Mode& mode, bool may_capture,
                           Captured& captured);
  void drop_spent_entries(FrontendCall& call, const std::string& why);
  Captured capture(FrontendCall& call, const aten::Mode& mode, const std::string& cause);
  /// Compiles the entry and adds it to the cache. Returns the error, if it cannot be compiled.
  std::optional<std::string> install(FrontendCall& call, Captured& captured);
  [[nodiscard]] bool is_full(const FrontendCall& call) const {
    return !call.has_room(cache_.size(), options_.trace_limit);
  }

  // Falling back.
  void run_eagerly(FrontendCall& call, bool compiles_submodules = false);
  void fall_back(FrontendCall& call, const Fallback& fallback);
  void fall_back_from(FrontendCall& call, size_t kind, Captured& captured);
  /// Runs the call eagerly, if captures of its kind have been of no use and are paused.
  [[nodiscard]] bool skip_capture(FrontendCall& call, size_t kind);
  /// Also under `fullgraph`, for a cause that is not in the function.
  void warn(const std::string& cause) { ledger_.warn(options_, {located(options_.home, cause)}); }

  Options options_;
  Ledger& ledger_;
  Cache cache_;
  int warm_ups_ = 0;
  std::unordered_map<size_t, Failures> failures_;  // by the kind of call
  Failures short_lived_;                           // traces that were soon out of date
};

}  // namespace pliant::driver
