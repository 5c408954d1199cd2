// A write yields a new version of a value. These passes put the versions of an input back in its
// memory, so that a plan touches only the elements that the program writes.
#pragma once

#include "ir/graph.h"

namespace pliant::passes {

/// An input that the program writes, and the output that is its last version.
struct WrittenInput {
  size_t input, output;
};

/// Sets `Value::lies_in` for the versions of each input that is written piece by piece. One that is
/// replaced whole is left to be computed like any other output. It needs the graph as captured,
/// since `simplify` may give a version other readers.
[[nodiscard]] ir::Graph write_inputs_in_place(const ir::Graph& graph,
                                              std::span<const WrittenInput> written);

/// Copies what is read of a version after, or while, its memory is written.
[[nodiscard]] ir::Graph copy_before_writes(const ir::Graph& graph);

}  // namespace pliant::passes
