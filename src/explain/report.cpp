#include "explain/report.h"

#include "ir/printer.h"

namespace pliant::explain {
namespace {

using plan::Note;
using runtime::CompiledGraph;
using Section = Report::Section;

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

/// Gives each long size a short name throughout the sections, and returns the list of those names.
std::string abbreviate(const ir::Graph& graph, std::vector<Section>& sections) {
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
    for (Section& section : sections) {
      section.text = replace_all(section.text, sizes[i], name);
      for (Report::Step& step : section.steps)
        step.note.text = replace_all(step.note.text, sizes[i], name);
    }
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

/// Where each symbol gets its value.
std::string list_origins(const ir::Graph& graph) {
  const std::vector<std::string> names = ir::value_names(graph);
  std::unordered_set<ir::Expr> seen;
  std::string text;
  for (const shape::Symbol& symbol : graph.scope->symbols()) {
    if (std::holds_alternative<shape::InputNumber>(symbol.origin))
      text += symbol.name + " is a Python number\n";
  }
  for (const ir::Node& node : graph.nodes) {
    std::vector<std::string> bound;
    if (node.is<ir::Bind>()) bound.push_back(to_string(node.as<ir::Bind>()->symbol));
    for (const ir::ValueId id : node.results) {
      for (const ir::Expr size : graph[id].declared) {
        if (size.kind() == shape::Kind::Symbol && seen.insert(size).second &&
            !std::holds_alternative<shape::InputNumber>(graph.scope->symbol(size).origin))
          bound.push_back(to_string(size));
      }
    }
    if (node.is<ir::Bind>()) seen.insert(node.as<ir::Bind>()->symbol);
    if (!bound.empty())
      text += ir::join(bound) + " from " + to_string(node, names) + at(node.where);
  }
  return text;
}

std::vector<Report::Step> steps_of(const CompiledGraph& compiled) {
  std::vector<Report::Step> steps;
  std::vector<size_t> positions;
  for (const Note& note : compiled.executor.plan().notes) {
    positions.push_back(steps.size());
    if (note.kind == Note::Kind::Check) continue;
    steps.push_back({note, compiled.executor.seconds(positions.size() - 1)});
    steps.back().note.follows.clear();
    for (const size_t earlier : note.follows) steps.back().note.follows.insert(positions[earlier]);
  }
  return steps;
}

std::string listing(const std::vector<Report::Step>& steps) {
  std::string text;
  for (const auto& [note, seconds] : steps) {
    if (note.kind == Note::Kind::Kernel)
      text += "kernel " + note.name + at(note.where) + note.text + "\n";
    if (note.kind == Note::Kind::Library)
      text += "library " + note.text + at(note.where) + "  because " + note.why + "\n";
    if (note.kind == Note::Kind::Read) text += note.text + at(note.where);
  }
  return text;
}

}  // namespace

std::vector<Section> sections_of(const runtime::Executable& executable) {
  const CompiledGraph& plan = executable.forward();
  std::vector<Section> sections = {{"checks", list_checks(plan.graph)},
                                   {"padding", executable.padding()},
                                   {"graph", to_string(plan.graph)},
                                   {"plan", "", steps_of(plan)}};
  const runtime::Backward* backward = executable.backward();
  const size_t count = backward != nullptr ? backward->stages().size() : 0;
  for (size_t s = count; s-- > 0;) {
    const runtime::BackwardStage& stage = backward->stages()[s];
    const std::string title = count > 1 ? c10::str("backward ", count - s) : "backward";
    if (stage.is_user_backward) {
      sections.push_back({title, stage.is_spent ? "already run inside the call"
                                                : "a hook or an autograd.Function, run in Python"});
      continue;
    }
    const CompiledGraph& part = backward->whole(stage.index);
    sections.push_back({title + " graph", to_string(part.graph)});
    sections.push_back({title + " plan", "", steps_of(part)});
  }
  const std::string legend = abbreviate(plan.graph, sections);
  sections.insert(sections.begin(), {"sizes", list_origins(plan.graph) + legend});
  return sections;
}

std::string to_text(const Report::Trace& trace) {
  std::string text = trace.title + "\n";
  for (const Section& section : trace.sections) {
    if (section.text.empty() && section.steps.empty()) continue;
    text += "  " + section.title + ":\n";
    std::istringstream lines(section.text + listing(section.steps));
    for (std::string line; std::getline(lines, line);) text += "    " + line + "\n";
  }
  return text;
}

std::string to_text(const Report& report) {
  std::string text = report.name + ": " + report.summary + "\n";
  for (const std::string& reason : report.fallbacks) text += "ran eagerly: " + reason + "\n";
  for (const Report::Trace& trace : report.traces) text += "\n" + to_text(trace);
  return text;
}

}  // namespace pliant::explain
