#pragma once

#include "passes/padding/bounds.h"

namespace pliant::passes::padding {

/// The graph in which a packed value is `[live tokens, ...]`, with a size of 1 for each axis that
/// it has lost. A partial value gets a new number, and any other keeps its own. The count of live
/// tokens is the last of the `later_symbols`.
JointGraph pack(const Survey& survey, const Proof& proof, const Bounds& bounds);

}  // namespace pliant::passes::padding
