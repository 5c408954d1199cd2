#include "python/explain.h"

namespace pliant::python {
namespace {

/// Guards on tensors, numbers and settings. Those that only hold the program's structure are
/// counted.
std::string list_guards(const Guards& guards) {
  using Kind = Expectation::Kind;
  std::string text;
  int others = 0;
  for (int i = 0; i < static_cast<int>(guards.size()); ++i) {
    const Label& label = guards.label(i);
    const Kind kind = guards.expectation(i).kind;
    const bool is_data = kind == Kind::Constant || kind == Kind::Tensor || kind == Kind::Int ||
                         kind == Kind::Float || kind == Kind::Length;
    if (is_data && label.name.find(".__") == std::string::npos) {
      text += label.name + " is " + label.expected + "  # " + label.where + "\n";
    } else {
      ++others;
    }
  }
  return text + "and " + std::to_string(others) +
         " on functions, classes, hooks and absent names\n";
}

}  // namespace

explain::Report::Trace describe_trace(const CacheEntry& entry, std::string title) {
  explain::Report::Trace trace{
      std::move(title) + " (" + entry.mode.to_string() + ")",
      {{"captured because", entry.cause}, {"guards", list_guards(entry.guards)}}};
  if (entry.executable)
    std::ranges::move(explain::sections_of(*entry.executable), std::back_inserter(trace.sections));
  return trace;
}

}  // namespace pliant::python
