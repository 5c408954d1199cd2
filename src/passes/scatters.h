#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// The gradient of a table that is read in several places is a sum of scatters, each into zeros as
/// large as the table. This makes each go on in the result of the one before.
[[nodiscard]] ir::Graph chain_scatters(const ir::Graph& graph);

}  // namespace pliant::passes
