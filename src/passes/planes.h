#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// A Convolution reads and writes whole planes. So what is made from one is laid out that way too,
/// where eager has it channels-last and nothing can see its strides.
[[nodiscard]] ir::Graph keep_planes(const ir::Graph& graph);

}  // namespace pliant::passes
