#pragma once

#include "passes/schedule.h"

namespace pliant::passes {

/// Makes one node of neighbouring matrix products that have the same left operand, such as the
/// query, key and value projections. Threads then start once for all, and one loop can finish all.
[[nodiscard]] ir::Graph group_products(const ir::Graph& graph);

/// Whether a kernel is one loop over the results of these products that needs, for each element of
/// its own, only the same element of theirs. It can then run on each patch as soon as that is made.
[[nodiscard]] bool is_epilogue(const Kernel& kernel, const ir::Node& products,
                               const ir::Graph& graph);

/// A small kernel that follows a convolution without reading it, as the scales of a batch norm do,
/// goes before it. The next one can then be its epilogue.
void prepare_epilogues(Schedule& schedule, const ir::Graph& graph);

/// Has a product read a matrix of int8 or half precision where it lies, in place of a wider copy.
[[nodiscard]] ir::Graph skip_widened_weights(const ir::Graph& graph);

/// Has attention read keys and values where they lie, in place of a copy that repeats each head.
[[nodiscard]] ir::Graph skip_repeated_heads(const ir::Graph& graph);

}  // namespace pliant::passes
