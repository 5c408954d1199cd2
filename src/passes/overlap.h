#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// Moves the readers of each collective's result as late as they can go, so that collectives which
/// do not depend on each other are all under way before any is waited for. Nodes with effects keep
/// their order, so a collective is never sent before a check that the program makes first.
[[nodiscard]] ir::Graph delay_readers(const ir::Graph& graph);

}  // namespace pliant::passes
