#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Which values get a loop of their own. The others are computed again inside each reader.
struct Realization {
  std::vector<bool> is_realized;  // by value
  std::vector<size_t> last_read;  // by value: the last node whose loop or call reads it
};

[[nodiscard]] Realization choose_realized(const ir::Graph& graph);

}  // namespace pliant::passes
