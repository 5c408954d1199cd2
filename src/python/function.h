// A compiled Python function: its driver, and those of the submodules that it falls back to.
#pragma once

#include "driver/driver.h"
#include "explain/report.h"
#include "python/cache_entry.h"

namespace pliant::python {

class Function {
 public:
  struct Options {
    driver::Options driver;
    std::vector<std::string> argument_names;
    bool dynamic;
  };
  /// With an owner, it serves the submodules of one class while the owner's Python runs natively.
  /// It then captures and warns in the owner's name.
  explicit Function(Options options, Function* owner = nullptr);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  object call(const Invocation& invocation);
  [[nodiscard]] std::shared_ptr<Function> function_for(handle submodule);

  [[nodiscard]] py::dict stats() const;
  [[nodiscard]] explain::Report report() const;
  void reset();
  static void reset_all();

  static inline bool compiling_is_allowed = true;
  // For the tests.
  static inline passes::Options pass_options;
  /// The calls of any function that have run eagerly, and have not raised.
  static inline int64_t eager_returns = 0;

 private:
  class PythonCall;
  struct Submodule {
    py::weakref type;
    std::shared_ptr<Function> function;
  };

  std::vector<std::string> argument_names_;
  bool dynamic_;
  Function& owner_;        // itself, unless it serves submodules
  driver::Ledger ledger_;  // in that case it counts only calls, which nobody reads
  driver::Driver driver_;
  History history_;
  std::vector<Submodule> submodules_;
};

}  // namespace pliant::python
