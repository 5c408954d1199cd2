// A compiled Python function: its driver, and those of its parts.
#pragma once

#include "driver/driver.h"
#include "explain/report.h"
#include "python/cache_entry.h"
#include "python/native_run.h"

namespace pliant::python {

class Function {
 public:
  struct Options {
    driver::Options driver;
    std::vector<std::string> argument_names;
    bool dynamic;
    bool is_piece = false;
  };
  /// With an owner, it serves a part of that one while its Python runs natively: the submodules of
  /// one class, or a piece of code. It then captures and warns in the owner's name.
  explicit Function(Options options, Function* owner = nullptr);
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;
  ~Function();

  /// The call of a part counts only if `is_owners`.
  object call(const Invocation& invocation, bool is_owners = false);
  /// For a submodule or a piece.
  [[nodiscard]] std::shared_ptr<Function> function_for(handle part);
  /// Whether it is a piece that has turned out to compute no tensor, and so is not worth its
  /// guards.
  [[nodiscard]] bool is_idle() const { return is_idle_; }

  [[nodiscard]] py::dict stats() const;
  [[nodiscard]] explain::Report report() const;
  [[nodiscard]] const driver::Driver& driver() const { return driver_; }
  void reset();
  static void reset_all();

  static inline bool compiling_is_allowed = true;
  // For the tests.
  static inline passes::Options pass_options;
  /// The calls of any function that have run eagerly, and have not raised.
  static inline int64_t eager_returns = 0;

 private:
  class PythonCall;
  struct Part {
    py::weakref key;  // a class, or a piece's code
    std::shared_ptr<Function> function;
  };

  std::vector<std::string> argument_names_;
  bool dynamic_;
  bool is_piece_;
  bool is_idle_ = false;
  Function& owner_;        // itself, unless it serves a part
  driver::Ledger ledger_;  // in that case it counts only calls, which nobody reads
  driver::Driver driver_;
  History history_;
  std::vector<Part> parts_;
  Splits splits_;
  py::dict split_code_;  // the cache of pliant/_pieces.py, which the parts share
};

}  // namespace pliant::python
