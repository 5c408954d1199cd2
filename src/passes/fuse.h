#pragma once

#include "passes/schedule.h"

namespace pliant::passes {

/// Groups the graph's nodes into kernels. It fuses at three levels: a value with one reader is
/// inlined into it; loops over the same elements merge; and loops over the same rows share a
/// kernel. `insert_copies` must have run.
[[nodiscard]] Schedule fuse(const ir::Graph& graph);

}  // namespace pliant::passes
