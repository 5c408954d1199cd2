#include "ir/printer.h"
#include "python/function.h"

namespace pliant::python {
namespace {

std::string section(const std::string& title, const std::string& body) {
  if (body.empty()) return "";
  std::string text = "  " + title + ":\n";
  std::istringstream lines(body);
  for (std::string line; std::getline(lines, line);) text += "    " + line + "\n";
  return text;
}

std::string at(const std::string& where) { return where.empty() ? "\n" : "  # " + where + "\n"; }

/// Guards on the arguments, the data and the settings. Those that only hold code in place are counted.
std::string list_guards(const Guards& guards) {
  using Kind = Expectation::Kind;
  std::string text;
  int on_code = 0;
  for (int i = 0; i < static_cast<int>(guards.size()); ++i) {
    const Label& label = guards.label(i);
    const Kind kind = guards.expectation(i).kind;
    const bool is_plumbing = label.name.find(".__") != std::string::npos || label.expected == "a function" || label.expected == "a module";
    if (kind == Kind::Absent || kind == Kind::Class || kind == Kind::Identical || kind == Kind::Same || is_plumbing) {
      ++on_code;
    } else {
      text += label.name + " is " + label.expected + at(label.where);
    }
  }
  return text + "and " + std::to_string(on_code) + " on functions, classes and absent names\n";
}

std::string list_checks(const ir::Graph& graph) {
  static constexpr std::array kOtherwise = {", else another trace", ", else eager raises", ", else ValueError"};
  std::string text;
  for (const ir::Check& check : graph.checks) text += to_string(check.condition) + kOtherwise[static_cast<size_t>(check.kind)] + at(check.where);
  return text;
}

}  // namespace

std::string Function::explain() const {
  std::string text = c10::str(options_.name, ": ", counters_.calls, " calls, ", counters_.captures, " captures, ", graphs_.size(), " compiles, ",
                              counters_.eager_calls, " eager calls\n");
  for (const std::string& reason : reported_) text += "ran eagerly: " + reason + "\n";
  int number = 0;
  for (size_t i = entries_.size(); i-- > 0;) {
    const Entry& entry = *entries_[i];
    if (!entry.executable || !entry.refusal.empty()) continue;
    const runtime::Plan& plan = entry.executable->forward();
    text += c10::str("\ntrace ", ++number, " (", entry.mode.to_string(), ")\n") + section("captured because", entry.cause) +
            section("guards", list_guards(entry.guards)) + section("checks", list_checks(plan.graph())) +
            section("graph", to_string(plan.graph())) + section("plan", plan.listing());
    if (const runtime::Backward* backward = entry.executable->backward()) {
      text += section("backward graph", to_string(backward->whole().graph())) + section("backward plan", backward->whole().listing());
    }
  }
  return text;
}

}  // namespace pliant::python
