#pragma once

#include "passes/schedule.h"

namespace pliant::passes {

/// Lets a loop that goes element by element write a result over an operand that nothing reads
/// again.
void reuse_operands(Schedule& schedule, const ir::Graph& graph);

}  // namespace pliant::passes
