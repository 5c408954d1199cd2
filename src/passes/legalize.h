#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Adds the copies that memory requires: under a reshape that cannot be a view, and for an output
/// that would share memory with an input or another output.
[[nodiscard]] ir::Graph insert_copies(const ir::Graph& graph);

}  // namespace pliant::passes
