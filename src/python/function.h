// A compiled function: its traces, and the decision between them, a capture and eager.
#pragma once

#include "python/attempt.h"

namespace pliant::python {

/// What the Python layer supplies.
struct Hooks {
  handle capture_error;
  handle warn;        // (function name, reason)
  handle read_marks;  // (tensor, name) -> [(dim, is_static, low, high)]
  handle mark_error;  // what that raises for a size outside its range
};

/// For the tests. See runtime::CompileOptions.
struct DebugOptions {
  bool verify = false;
  bool reference = false;
};

struct Counters {
  int64_t calls = 0;
  int64_t captures = 0;
  int64_t eager_calls = 0;
};

class Function {
 public:
  struct Options {
    std::string name;
    std::vector<std::string> argument_names;
    bool fullgraph;
    bool dynamic;
  };
  explicit Function(Options options);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  object call(const Invocation& call);
  [[nodiscard]] py::dict stats() const;
  [[nodiscard]] std::string explain() const;  // in explain.cpp
  void reset();
  static void reset_all();

  static inline Hooks hooks;
  static inline DebugOptions debug_options;

 private:
  using EntryPtr = std::shared_ptr<const Entry>;
  enum class Verdict : uint8_t { Served, Eager, Missed };

  Verdict try_entries(const Invocation& call, const runtime::Mode& mode, object& result,
                      std::string* why);
  object call_slowly(const Invocation& call, const runtime::Mode& mode);
  Captured capture(const Invocation& call, std::string cause);
  void install(Captured& captured);
  object run_eagerly(const Invocation& call);
  object fall_back(const Invocation& call, Captured& captured);
  void report(const std::string& reason);

  Options options_;
  std::vector<EntryPtr> entries_;  // those that compile come first, newest first
  EntryPtr ran_last_;
  History history_;
  std::unordered_set<size_t> graphs_;  // digests of their canonical text
  std::vector<std::string> reported_;
  Counters counters_;
  int warm_ups_ = 0;
  runtime::CompileClock clock_ = std::make_shared<std::atomic<double>>(0);
};

/// Adds the Python class that wraps a Function.
void define_compiled_function(py::module_& module);

}  // namespace pliant::python
