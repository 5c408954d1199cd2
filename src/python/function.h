// A compiled function: the decision between its traces, a capture and eager.
#pragma once

#include "driver/backoff.h"
#include "driver/cache.h"
#include "explain/report.h"
#include "python/attempt.h"

namespace pliant::python {

/// What the Python layer supplies. pliant/_hooks.py describes each.
struct Hooks {
  handle capture_error;
  handle mark_error;
  handle read_marks;
  handle warn;
  handle logger;
  handle identify;
};

struct Counters {
  int64_t calls = 0;
  int64_t captures = 0;
  int64_t compiles = 0;
  int64_t eager_calls = 0;
  int64_t collectives = 0;
};

class Function {
 public:
  struct Options {
    std::string name;
    std::string home;  // the file and line of its definition
    std::vector<std::string> argument_names;
    bool fullgraph;
    bool dynamic;
    size_t trace_limit;
    int64_t bucket_bytes;
  };
  /// With an owner, it is a part: it serves the modules of one class while the owner's Python runs
  /// natively, and counts and warns in the owner's name.
  explicit Function(Options options, Function* owner = nullptr);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  object call(const Invocation& call);
  [[nodiscard]] std::shared_ptr<Function> part_for(handle module);

  [[nodiscard]] py::dict stats() const;
  [[nodiscard]] explain::Report report() const;  // in explain.cpp
  void reset();
  static void reset_all();

  static inline Hooks hooks;
  static inline passes::Options debug_options;
  static inline bool compiling_is_allowed = true;
  /// For the tests: the calls of any function that have run eagerly, and have not raised.
  static inline int64_t eager_returns = 0;

 private:
  struct Part {
    py::weakref type;
    std::shared_ptr<Function> function;
  };

  /// Why a call runs eagerly, and how.
  struct Fallback {
    std::string reason;
    /// Eager may raise too, and then its error is the one to show. So the warning comes afterwards.
    bool may_raise = false;
    bool in_parts = false;
    bool has_started = true;  // as in Captured
  };

  /// The captures of one kind of call that have left no entry, and the last of them.
  struct Failures {
    Backoff backoff;
    Fallback last;
    bool eager_raised = false;
  };

  object conclude(const Invocation& call, Search& search);
  object call_slowly(const Invocation& call, const aten::Mode& mode);
  Search search_or_capture(const Invocation& call, const aten::Mode& mode, bool may_capture,
                           Captured& captured);
  void drop_spent_entries(const std::string& why);
  Captured capture(const Invocation& call, const std::string& cause);
  void install(Captured& captured);
  [[nodiscard]] bool is_full() const { return entries_.size() >= options_.trace_limit; }
  [[nodiscard]] bool is_part() const { return &owner_ != this; }

  // In fallback.cpp.
  object run_eagerly(const Invocation& call, bool in_parts = false);
  /// Whether this thread is deep in the function's own fallbacks, as in a recursion.
  [[nodiscard]] bool keeps_falling_back() const;
  object fall_back(const Invocation& call, const Fallback& fallback);
  object fall_back_from(const Invocation& call, size_t kind, Captured& captured);
  /// Runs the call eagerly, if captures of its kind have been of no use and are paused.
  std::optional<object> skip_capture(const Invocation& call, size_t kind);
  /// Raises under `fullgraph`, and else warns.
  void announce(const Fallback& fallback);
  /// Once for each cause.
  void warn(const Fallback& fallback);
  [[noreturn]] void throw_capture_error(const std::string& reason) const;

  Options options_;
  Function& owner_;  // itself, unless it is a part
  Entries entries_;
  History history_;
  int warm_ups_ = 0;
  std::unordered_map<size_t, Failures> failures_;  // by the kind of call
  Failures short_lived_;                           // traces that were soon out of date
  // The owner keeps these for its parts too.
  std::vector<Part> parts_;
  EntryPtr ran_last_;
  std::unordered_set<size_t> graphs_;  // digests of their canonical text
  std::vector<std::string> announced_;
  bool has_announced_limit_ = false;
  bool has_announced_ban_ = false;
  Counters counters_;
  kernel::SharedCosts clock_ = std::make_shared<kernel::Costs>();
};

/// What `explain` shows of one trace.
explain::Report::Trace describe_trace(const CacheEntry& entry, std::string title);

/// The function that a compiled one wraps, or null for anything else.
object unwrap_compiled(PythonState& state, handle callee);

/// Adds the Python class that wraps a Function.
void define_compiled_function(py::module_& module);

}  // namespace pliant::python
