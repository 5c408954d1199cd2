#pragma once

#include "passes/schedule.h"

namespace pliant::passes {

/// Puts the loops of a GPU's kernel in the form that its threads take. The shared loops are the
/// rows, and a nest that reduces does so over all its other loops. Loops merge wherever every
/// cursor runs straight on, since a thread divides to find its place in each. Scratch is laid out
/// for all the rows, so that the nests can also run one after another.
void arrange_for_gpu(Kernel& kernel);

}  // namespace pliant::passes
