// A report as an HTML page. A plan is drawn with a row for each step, in the order that they run,
// beside lanes in which its values flow.
#include <iomanip>

#include "explain/html.h"

namespace pliant::explain {
namespace {

constexpr int kRowHeight = 44;  // as in the style sheet
constexpr int kLaneWidth = 12;
constexpr int kMostLanes = 24;  // any more share the last

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --kernel: #2b7de9; --library: #d9730d; --read: #888 }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 75em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.2em; margin-top: 2em; border-bottom: 1px solid #8884 }
summary { cursor: pointer; font-weight: 600; margin: .5em 0 }
pre, code, .step { font: 13px/20px ui-monospace, monospace }
pre { overflow: auto; max-height: 40em; padding: .6em; background: #8881 }
.kernel { color: var(--kernel) } .library { color: var(--library) } .read { color: var(--read) }
.plan { display: flex } .plan svg { flex: none } .steps { flex: 1; min-width: 0 }
path { fill: none; stroke: currentColor; stroke-width: 1.5; opacity: .55 } circle { fill: currentColor }
.step { display: flex; gap: 1em; align-items: center; height: 44px; padding: 0 .5em }
.step:nth-child(odd) { background: #8881 }
.what { flex: 1; min-width: 0 } .what div { overflow: hidden; text-overflow: ellipsis; white-space: nowrap }
.more { color: CanvasText; opacity: .7 }
.time { width: 6em; text-align: right; color: CanvasText }
.bar { width: 15% } .bar div { height: 12px; background: currentColor }
</style>
)";

/// Names from the user's program stay text.
std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool is_markup = c == '<' || c == '>' || c == '&' || c == '"' || c == '\'';
    safe += is_markup ? "&#" + std::to_string(c) + ";" : std::string(1, c);
  }
  return safe;
}

const char* class_of(const plan::Note& note) {
  if (note.kind == plan::Note::Kind::Kernel) return "kernel";
  return note.kind == plan::Note::Kind::Library ? "library" : "read";
}

std::string duration(double seconds) {
  const bool is_long = seconds >= 1e-3;
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << seconds * (is_long ? 1e3 : 1e6)
       << (is_long ? " ms" : " &micro;s");
  return text.str();
}

/// A value that only the next step reads goes straight down. Any other keeps a lane until its last
/// reader.
std::string draw_flow(const std::vector<Report::Step>& steps) {
  std::vector<size_t> last_reader(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const size_t from : steps[i].note.follows) last_reader[from] = i;
  }
  std::vector<size_t> busy_until;
  std::vector<int> lanes(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    if (last_reader[i] <= i + 1) continue;
    auto lane = std::ranges::find_if(busy_until, [&](size_t until) { return until <= i; });
    if (lane == busy_until.end()) lane = busy_until.insert(lane, 0);
    *lane = last_reader[i];
    lanes[i] = std::min<int>(static_cast<int>(lane - busy_until.begin()) + 1, kMostLanes);
  }
  const int x = (std::ranges::max(lanes) + 1) * kLaneWidth;
  const auto y = [](size_t row) { return static_cast<int64_t>(row) * kRowHeight + kRowHeight / 2; };
  std::ostringstream svg;
  svg << "<svg role=\"img\" aria-label=\"which steps read which\" width=\"" << x + kLaneWidth
      << "\" height=\"" << steps.size() * kRowHeight << "\">";
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const size_t from : steps[i].note.follows) {
      svg << "<path class=\"" << class_of(steps[from].note) << "\" d=\"M" << x << ' ' << y(from);
      if (from + 1 < i) {
        const int lane = x - lanes[from] * kLaneWidth;
        svg << 'Q' << lane << ' ' << y(from) << ' ' << lane << ' ' << y(from) + kRowHeight / 2
            << 'V' << y(i) - kRowHeight / 2 << 'Q' << lane << ' ' << y(i) << ' ' << x << ' '
            << y(i);
      } else {
        svg << 'V' << y(i);
      }
      svg << "\"/>";
    }
  }
  for (size_t i = 0; i < steps.size(); ++i)
    svg << "<circle class=\"" << class_of(steps[i].note) << "\" cx=\"" << x << "\" cy=\"" << y(i)
        << "\" r=\"5\"/>";
  return svg.str() + "</svg>";
}

std::string draw_plan(const std::vector<Report::Step>& steps) {
  const double longest = std::ranges::max(steps, {}, &Report::Step::seconds).seconds;
  double total = 0;
  std::ostringstream rows;
  for (const auto& [note, seconds] : steps) {
    total += seconds;
    const bool is_kernel = note.kind == plan::Note::Kind::Kernel;
    const std::string file = note.where.substr(note.where.rfind('/') + 1);
    rows << "<div class=\"step " << class_of(note) << "\" title=\""
         << escaped(note.text + "\n" + note.where) << "\"><div class=\"what\"><div>"
         << escaped(is_kernel ? note.name : note.text) << " <span class=\"more\">" << escaped(file)
         << "</span></div><div class=\"more\">" << escaped(is_kernel ? note.text : note.why)
         << "</div></div><div class=\"time\">" << (seconds > 0 ? duration(seconds) : "")
         << "</div><div class=\"bar\"><div style=\"width:"
         << (longest > 0 ? std::lround(100 * seconds / longest) : 0) << "%\"></div></div></div>\n";
  }
  return "<p><span class=\"kernel\">Fused kernels</span> and <span class=\"library\">library "
         "calls</span>, " +
         (total > 0 ? "which took " + duration(total) + " in a recent run."
                    : "which have not run.") +
         "</p><div class=\"plan\">" + draw_flow(steps) + "<div class=\"steps\">" + rows.str() +
         "</div></div>";
}

}  // namespace

std::string to_html(const Report& report) {
  std::ostringstream page;
  page << kHead << "<title>" << escaped(report.name) << "</title><h1>" << escaped(report.name)
       << "</h1><p>" << escaped(report.summary) << "</p>\n";
  for (const std::string& reason : report.fallbacks)
    page << "<p>Ran eagerly: <code>" << escaped(reason) << "</code></p>\n";
  for (const Report::Trace& trace : report.traces) {
    page << "<h2>" << escaped(trace.title) << "</h2>\n";
    for (const auto& [title, text, steps] : trace.sections) {
      if (text.empty() && steps.empty()) continue;
      const bool is_short = std::ranges::count(text, '\n') <= 4;
      page << (is_short ? "<details open>" : "<details>") << "<summary>" << escaped(title)
           << "</summary>"
           << (steps.empty() ? "<pre>" + escaped(text) + "</pre>" : draw_plan(steps))
           << "</details>\n";
    }
  }
  return page.str() + "</html>\n";
}

}  // namespace pliant::explain
