#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Adds the copies that memory requires: under a reshape that cannot be a view, and for an output
/// or a saved value that would share memory with an input, a constant or another output. A library
/// call's view of an input stays one, and so does its last version if that is written in place.
[[nodiscard]] ir::Graph insert_copies(const ir::Graph& graph);

}  // namespace pliant::passes
