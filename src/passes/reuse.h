#pragma once

#include "passes/in_place.h"
#include "passes/schedule.h"

namespace pliant::passes {

/// Lets a loop that goes element by element write a result over an operand that nothing reads
/// again.
void reuse_operands(Schedule& schedule, const ir::Graph& graph);

/// Lets a loop that computes all of an input anew write straight over it, in the steps from `first`
/// on. Returns the positions of the outputs for which it does.
std::vector<size_t> overwrite_inputs(Schedule& schedule, const ir::Graph& graph,
                                     std::span<const WrittenInput> written, size_t first);

}  // namespace pliant::passes
