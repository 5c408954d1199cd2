#pragma once

#include "ir/graph.h"

namespace pliant::ir {

/// Throws std::logic_error, naming the node and its source line, if the graph is malformed.
void verify(const Graph& graph);

}  // namespace pliant::ir
