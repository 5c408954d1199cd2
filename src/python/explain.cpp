#include "python/function.h"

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

explain::Report Function::report() const {
  explain::Report report{
      options_.name,
      c10::str(counters_.calls, " calls, ", counters_.captures, " captures, ", counters_.compiles,
               " compiles, ", counters_.eager_calls, " eager calls"),
      announced_};
  const auto add = [&](const Function& function, const std::string& of) {
    int number = 0;
    for (const EntryPtr& entry : function.entries_.in_order_of_capture()) {
      if (entry->refusal.empty())
        report.traces.push_back(describe_trace(*entry, c10::str("trace ", ++number, of)));
    }
  };
  add(*this, "");
  for (const Part& part : parts_)
    add(*part.function, " of submodule " + part.function->options_.name);
  return report;
}

}  // namespace pliant::python
