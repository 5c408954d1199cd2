// One trace of a pure C++ function: how it is captured, and how it serves a call.
#pragma once

#include "aten/mode.h"
#include "pliant/compile.h"
#include "runtime/executable.h"

namespace pliant::api {

using detail::Flat;

/// A function whose ops follow from its arguments.
struct PureFunction {
  detail::Function::Body body;
  std::vector<bool> has_fixed_sizes;  // for its first tensors, which are like parameters if so
};

struct Trace {
  struct Outcome {
    enum class Verdict : uint8_t {
      Missed,
      Served,
      Refused,  // the call is to run eagerly
      Failed,   // likewise, but eager is expected to throw
    };
    Verdict verdict = Verdict::Missed;
    std::string reason;
  };

  /// Runs the function once, and undoes what that did to tensors.
  Trace(const PureFunction& function, const Flat& arguments);

  Outcome run(const Flat& arguments, Flat& results) const;

  /// Whether a tensor that it used from outside has died, so that no call can match.
  [[nodiscard]] bool is_spent() const;

  int attempts = 0;
  std::string graph;       // canonical
  std::string refusal;     // if not empty, why calls that match must run eagerly
  bool threw = false;      // which eager may do as well
  bool is_lasting = true;  // the refusal holds for other calls that match

 private:
  class Attempt;

  aten::Mode mode_ = aten::Mode::current();
  std::vector<int64_t> numbers_;
  // Each input of the plan is an argument, or else a tensor that the function reached by itself.
  std::vector<std::pair<size_t, size_t>> repeats_;  // arguments that are an earlier one
  std::vector<size_t> arguments_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> outside_;
  std::optional<runtime::Executable> executable_;
  std::vector<size_t> results_;     // positions among the output specs
  std::vector<int> inputs_behind_;  // by result, or -1
  std::vector<int64_t> result_numbers_;
};

}  // namespace pliant::api
