// A compiled function: its traces, and the decision between them, a capture and eager.
#pragma once

#include "python/attempt.h"
#include "runtime/report.h"

namespace pliant::python {

/// What the Python layer supplies. pliant/_hooks.py describes each.
struct Hooks {
  handle capture_error;
  handle mark_error;
  handle read_marks;
  handle warn;
  handle logger;
  handle compiling_ban;
  handle identify;
};

/// For the tests. See runtime::CompileOptions.
struct DebugOptions {
  bool verify = false;
  bool reference = false;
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
  [[nodiscard]] runtime::Report report() const;  // in explain.cpp
  void reset();
  static void reset_all();

  static inline Hooks hooks;
  static inline DebugOptions debug_options;

 private:
  using EntryPtr = std::shared_ptr<const Entry>;
  enum class Verdict : uint8_t { Served, Eager, InParts, Missed };
  struct Part {
    py::weakref type;
    std::shared_ptr<Function> function;
  };

  Verdict try_entries(const Invocation& call, const runtime::Mode& mode, object& result,
                      std::string* why);
  object call_slowly(const Invocation& call, const runtime::Mode& mode);
  Captured capture(const Invocation& call, const std::string& cause);
  void install(Captured& captured);
  object run_eagerly(const Invocation& call, bool in_parts = false);
  object fall_back(const Invocation& call, Captured& captured);
  void announce(const std::string& reason, bool has_started);
  void announce_once(bool& done, const std::string& reason);

  Options options_;
  Function& owner_;                // itself, unless it is a part
  std::vector<EntryPtr> entries_;  // those that compile come first, newest first
  History history_;
  int warm_ups_ = 0;
  // The owner keeps these for its parts too.
  std::vector<Part> parts_;
  EntryPtr ran_last_;
  std::unordered_set<size_t> graphs_;  // digests of their canonical text
  std::vector<std::string> announced_;
  bool has_announced_limit_ = false;
  bool has_announced_ban_ = false;
  Counters counters_;
  runtime::CompileClock clock_ = std::make_shared<jit::Costs>();
};

/// What `explain` shows of one trace.
runtime::Report::Trace describe_trace(const Entry& entry, std::string title);

/// Adds the Python class that wraps a Function.
void define_compiled_function(py::module_& module);

}  // namespace pliant::python
