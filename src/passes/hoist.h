#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Moves to the front each read of a number that is made from scalar inputs alone, as the step
/// counts of an optimizer are. No check then follows the writes to its tensors, which so need no
/// copies. The inputs come first, in their order.
[[nodiscard]] ir::Graph hoist_reads(const ir::Graph& graph);

}  // namespace pliant::passes
