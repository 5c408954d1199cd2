// What a pure C++ function's trace needs besides its plan, and how that is captured.
#pragma once

#include "driver/captured.h"
#include "pliant/compile.h"

namespace pliant::api {

using detail::Flat;

/// A function whose ops follow from its arguments.
struct PureFunction {
  detail::Function::Body body;
  std::vector<bool> has_fixed_sizes;  // for its first tensors, which are like parameters if so
};

struct CacheEntry final : driver::CacheEntry {
  explicit CacheEntry(std::vector<int64_t> numbers) : numbers(std::move(numbers)) {}

  std::vector<int64_t> numbers;                    // among the arguments
  std::vector<std::pair<size_t, size_t>> repeats;  // arguments that are an earlier one
  // Each input of the plan is an argument, or else a tensor that the function reached by itself.
  std::vector<size_t> arguments;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> reached;

  std::vector<size_t> results;     // positions among the output specs
  std::vector<int> inputs_behind;  // by result, or -1
  std::vector<int64_t> result_numbers;

  /// Whether a tensor that it has reached has died, so that no call can match.
  [[nodiscard]] bool is_spent() const override;
  /// Serves the call, or says why not.
  std::optional<driver::Mismatch> run(const Flat& given, driver::Lookup& lookup, Flat& made) const;
};

/// Runs the function on traced tensors, and undoes what that did to real ones.
driver::Captured capture_call(const PureFunction& function, const Flat& arguments);

}  // namespace pliant::api
