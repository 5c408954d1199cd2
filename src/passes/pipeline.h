// The order of the passes. A graph with a backward goes through `partition` first, and each of its
// parts then comes here.
#pragma once

#include "passes/in_place.h"
#include "passes/schedule.h"

namespace pliant::passes {

struct Options {
  bool verify = false;        // the graph, after every pass
  bool reference = false;     // leave nothing to fuse: see reference.h
  bool zero_padding = false;  // see padding/padding.h
};

/// Runs the passes that take a graph to a graph.
[[nodiscard]] ir::Graph optimize(ir::Graph graph, std::span<const WrittenInput> written,
                                 const Options& options);

struct Scheduled {
  Schedule schedule;
  /// No work from this position on can make the plan miss, so its writes need no undo.
  size_t first_certain;
  std::vector<bool> in_place;  // by output: whether it is left in the input that it is a version of
};

/// Fuses an optimized graph into kernels, and chooses the memory that each of them writes.
[[nodiscard]] Scheduled schedule(const ir::Graph& graph, std::span<const WrittenInput> written);

}  // namespace pliant::passes
