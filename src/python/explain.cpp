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

std::string replace_all(const std::string& text, const std::string& from, const std::string& to) {
  std::string result;
  size_t start = 0;
  for (size_t found = 0; (found = text.find(from, start)) != std::string::npos;
       start = found + from.size()) {
    result.append(text, start, found - start).append(to);
  }
  return result.append(text, start);
}

std::string at(const std::string& where) { return where.empty() ? "\n" : "  # " + where + "\n"; }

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
      text += label.name + " is " + label.expected + at(label.where);
    } else {
      ++others;
    }
  }
  return text + "and " + std::to_string(others) +
         " on functions, classes, hooks and absent names\n";
}

/// Gives each long size a short name throughout the text, and returns the list of those names.
std::string abbreviate(const ir::Graph& graph, std::string& text) {
  constexpr size_t kLongest = 24;
  std::vector<std::string> sizes;
  for (const ir::Node& node : graph.nodes) {
    for (const ir::ValueId id : node.results) {
      for (const ir::Expr size : graph[id].sizes) {
        // A sum's text may be part of another's by chance. A call's cannot.
        const bool is_call = size.kind() >= shape::Kind::Min && size.kind() <= shape::Kind::Select;
        const std::string name = is_call ? to_string(size) : "";
        if (name.size() > kLongest && std::ranges::find(sizes, name) == sizes.end())
          sizes.push_back(name);
      }
    }
  }
  std::string legend;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const std::string name = "n" + std::to_string(i);
    legend += name + " = " + sizes[i] + "\n";
    text = replace_all(text, sizes[i], name);
    for (size_t later = i + 1; later < sizes.size(); ++later)
      sizes[later] = replace_all(sizes[later], sizes[i], name);
  }
  return legend;
}

std::string list_checks(const ir::Graph& graph) {
  static constexpr std::array kOtherwise = {", else another trace", ", else eager raises",
                                            ", else ValueError"};
  std::string text;
  for (const ir::Check& check : graph.checks)
    text +=
        to_string(check.condition) + kOtherwise[static_cast<size_t>(check.kind)] + at(check.where);
  return text;
}

}  // namespace

std::string Function::explain() const {
  std::string text =
      c10::str(options_.name, ": ", counters_.calls, " calls, ", counters_.captures, " captures, ",
               graphs_.size(), " compiles, ", counters_.eager_calls, " eager calls\n");
  for (const std::string& reason : reported_) text += "ran eagerly: " + reason + "\n";
  int number = 0;
  for (size_t i = entries_.size(); i-- > 0;) {
    const Entry& entry = *entries_[i];
    if (!entry.executable || !entry.refusal.empty()) continue;
    const runtime::Plan& plan = entry.executable->forward();
    std::string code = section("checks", list_checks(plan.graph())) +
                       section("graph", to_string(plan.graph())) + section("plan", plan.listing());
    if (const runtime::Backward* backward = entry.executable->backward()) {
      const std::vector<runtime::Stage>& stages = backward->stages();
      for (size_t s = stages.size(); s-- > 0;) {
        const std::string title =
            stages.size() > 1 ? c10::str("backward ", stages.size() - s) : "backward";
        if (stages[s].is_callout) {
          code += section(title, "a hook or an autograd.Function, run in Python");
          continue;
        }
        const runtime::Plan& part = backward->whole(stages[s].index);
        code += section(title + " graph", to_string(part.graph())) +
                section(title + " plan", part.listing());
      }
    }
    const std::string sizes = abbreviate(plan.graph(), code);
    text += c10::str("\ntrace ", ++number, " (", entry.mode.to_string(), ")\n",
                     section("captured because", entry.cause),
                     section("guards", list_guards(entry.guards)), section("sizes", sizes), code);
  }
  return text;
}

}  // namespace pliant::python
