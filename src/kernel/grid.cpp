#include "kernel/grid.h"

#include <algorithm>

namespace pliant::kernel {

int lanes_for(const Body& body) {
  constexpr int kMostWideCost = 64;  // beyond it, more lanes only take registers and time to load
  const auto scatters = [](const Instruction& step) { return step.writes() && step.index() >= 0; };
  if (std::ranges::any_of(body, scatters)) return 1;  // a warp's atomics then fall in one line
  const auto moves_halves = [](const Instruction& step) {
    return step.has_cursor() && is_half(step.dtype);
  };
  return std::ranges::any_of(body, moves_halves) && cost(body) <= kMostWideCost ? 8 : 4;
}

std::string to_string(const Grid& grid) {
  std::string text;
  const auto line = [&](const char* title, const std::vector<Grid::Argument>& list) {
    text += title;
    for (const Grid::Argument argument : list) text += " " + std::to_string(argument);
    text += "\n";
  };
  line(grid.rows_are_adjacent ? "adjacent rows" : "rows", grid.row_extents);
  for (const Grid::Nest& nest : grid.nests) {
    line("nest", {nest.elements, nest.vectors, nest.lanes});
    line("extents", nest.extents);
    line("scalars", nest.scalars);
    for (size_t i = 0; i < nest.cursors.size(); ++i) {
      const Grid::Cursor& cursor = nest.cursors[i];
      line(cursor.is_scratch ? "scratch" : "cursor",
           {cursor.start, static_cast<int>(nest.variant[i])});
      line("strides", cursor.strides);
    }
    text += to_string(nest.body);
  }
  return text;
}

}  // namespace pliant::kernel
