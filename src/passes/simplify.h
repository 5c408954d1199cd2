#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Applies what is known about sizes, merges chains of views and equal nodes, and drops dead ones.
/// It leaves `x * 0` and the like: infinities, NaN and signed zeros would tell.
[[nodiscard]] ir::Graph simplify(const ir::Graph& graph);

/// Drops the nodes that no output needs, keeping those for which `keep` is true.
[[nodiscard]] ir::Graph prune(const ir::Graph& graph,
                              const std::function<bool(const ir::Node&)>& keep = ir::has_effect);

/// Text that is equal for graphs that differ only in layout, checks and source lines.
[[nodiscard]] std::string canonical_text(const ir::Graph& graph);

}  // namespace pliant::passes
