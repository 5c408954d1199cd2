#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Where all readers of a value take the same slice of it, computes that slice alone, and so on
/// back through pointwise ops, reductions and products. A model that keeps only its first or last
/// token then runs the end of its last layer on that token. Products must not be grouped yet.
[[nodiscard]] ir::Graph narrow_to_slices(const ir::Graph& graph);

}  // namespace pliant::passes
