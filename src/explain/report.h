// What `explain` shows, and its form as text.
#pragma once

#include "runtime/executable.h"

namespace pliant::explain {

struct Report {
  struct Step {
    plan::Note note;  // `follows` counts these steps
    double seconds;
  };
  /// A titled text, or a plan.
  struct Section {
    std::string title;
    std::string text;
    std::vector<Step> steps;
  };
  struct Trace {
    std::string title;
    std::vector<Section> sections;
  };

  std::string name;
  std::string summary;
  std::vector<std::string> fallbacks;
  std::vector<Trace> traces;
};

/// The sizes, checks, graphs and plans of a trace.
std::vector<Report::Section> sections_of(const runtime::Executable& executable);

std::string to_text(const Report::Trace& trace);
std::string to_text(const Report& report);

}  // namespace pliant::explain
