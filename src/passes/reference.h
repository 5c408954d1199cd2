#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Replaces each node that would be fused by a call that computes it with ATen. The plan that
/// results is slow, and serves as an oracle: if it is right and the fused one is wrong, then
/// capture is not at fault. A call's numbers are its result's sizes, and then the node's own.
[[nodiscard]] ir::Graph lower_to_aten(const ir::Graph& graph);

}  // namespace pliant::passes
