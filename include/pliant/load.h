// Serves a model that `pliant.save` has written, with no Python. docs/saving.md is its manual.
#pragma once

#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <vector>

#include "pliant/jagged.h"

namespace pliant {

/// The file is not one that this release can load. The message names it.
struct PLIANT_API LoadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// No trace in the file serves a call. The message names the guard or the branch that has failed.
struct PLIANT_API GuardError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A jagged batch as an argument, or as a part of a result. Its offsets may also be int32.
PLIANT_API c10::IValue to_ivalue(const Jagged& batch);
PLIANT_API Jagged to_jagged(const c10::IValue& value);

/// In the order of the call.
using Keywords = std::vector<std::pair<std::string, c10::IValue>>;

/// Any thread may call it. Copies share their weights and their code.
class PLIANT_API Model {
 public:
  /// Takes its arguments as the function did in Python: by position, or by keyword.
  /// Where that returned an object, this returns a dict of its attributes.
  [[nodiscard]] c10::IValue call(c10::ArrayRef<c10::IValue> arguments,
                                 const Keywords& keywords = {}) const;

  template <class... Arguments>
  c10::IValue operator()(const Arguments&... arguments) const {
    return call(std::vector<c10::IValue>{boxed(arguments)...});
  }

 private:
  friend Model load(const std::filesystem::path& path);
  struct State;

  explicit Model(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  static c10::IValue boxed(const Jagged& batch) { return to_ivalue(batch); }
  static c10::IValue boxed(c10::IValue value) { return value; }

  std::shared_ptr<const State> state_;
};

/// Verifies the file, maps its weights, and compiles its traces for this processor. Throws
/// LoadError, or std::filesystem::filesystem_error if the file cannot be opened.
PLIANT_API Model load(const std::filesystem::path& path);

}  // namespace pliant
