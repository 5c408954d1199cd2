// One trace of a function: when it applies, and what to do then.
#pragma once

#include "python/recipe.h"
#include "runtime/mode.h"

namespace pliant::python {

struct Entry {
  std::string home;  // the function's file and line
  runtime::Mode mode;
  size_t positional = 0;
  object keywords;  // their names, or null
  Guards guards;
  std::vector<int> tensor_sources;
  std::vector<int> number_sources;
  std::vector<std::pair<int, int>> nested_sources;  // of each nested tensor, and of its values
  std::vector<size_t> dtensor_inputs;
  std::optional<runtime::Executable> executable;
  Recipe recipe;
  /// If not empty, why calls that match must run eagerly. The executable then only checks sizes.
  std::string refusal;
  bool has_started = false;  // as in Captured
  /// If its backward guesses how gradients are spread: what is known of that, and how much was
  /// then.
  std::shared_ptr<const LearntShardings> shardings;
  size_t shardings_learnt = 0;
  /// Why the entries before it did not serve.
  std::string cause;

  struct Mismatch {
    enum class Stage : uint8_t { Mode, Signature, Guard, Plan };
    Stage stage;
    int guard = -1;
    std::optional<runtime::Miss> miss;
    bool is_spent = false;  // no later call can match either
  };

  /// Serves the call, or says why not. With `why`, also in words.
  std::optional<Mismatch> run(const Invocation& call, const runtime::Mode& current,
                              handle read_marks, object& result, std::string* why) const;

 private:
  [[nodiscard]] std::string describe_miss(const runtime::Miss& miss, runtime::Inputs inputs,
                                          const runtime::Frame& frame) const;
};

}  // namespace pliant::python
