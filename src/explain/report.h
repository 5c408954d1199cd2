// What `explain` shows, and the two forms that it shows it in.
#pragma once

#include "runtime/executor/executor.h"

namespace pliant::runtime {

struct Report {
  struct Step {
    Note note;  // `follows` counts these steps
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

class Executable;

/// The sizes, checks, graphs and plans of a trace.
std::vector<Report::Section> sections_of(const Executable& executable);

std::string to_text(const Report::Trace& trace);
std::string to_text(const Report& report);
/// One page that needs no other file, and has no script. In page.cpp.
std::string to_html(const Report& report);

}  // namespace pliant::runtime
