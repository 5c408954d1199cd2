// What fusion produces: the order of work in a plan.
#pragma once

#include "ir/graph.h"
#include "kernel/body.h"

namespace pliant::passes {

/// The elements that a cursor visits, as a function of the loop's index.
struct Cursor {
  ir::ValueId buffer = ir::kNoValue;  // none for an index
  ir::Affine address;
};

/// One loop nest.
struct LoopNest {
  ir::Sizes extents;  // outermost first
  kernel::Body body;
  std::vector<Cursor> cursors;
  std::vector<ir::Expr> scalars;
};

/// A value that only one kernel touches. It lives in a thread's cache, a block of rows at a time.
struct Scratch {
  ir::ValueId value;
  ir::Expr row_elements;
};

/// Loop nests whose outer `shared` loops are the same, and in which no row depends on another. A
/// thread takes a block of rows through all the loop nests before it starts the next.
struct Kernel {
  size_t shared = 0;
  std::vector<LoopNest> nests;
  std::vector<Scratch> scratch;
  /// The buffers that it is first to write, each with a dead one to take over, or kNoValue.
  std::vector<std::pair<ir::ValueId, ir::ValueId>> results;
  /// If it is a Write or a Scatter in the memory of an input, the position of that node.
  std::optional<size_t> in_place;
  ir::Device device = ir::Device::Cpu;
  /// On a GPU: whether neighbours in memory are in different rows, as in a sum over columns.
  bool rows_are_adjacent = false;
};

/// A node that is not fused: a product, a library call or a bind.
struct Unfused {
  size_t node;
};

using Schedule = std::vector<std::variant<Kernel, Unfused>>;

/// One line for each loop, given the names of the graph's values.
std::string to_string(const Kernel& kernel, std::span<const std::string> names);
/// A short name made of its first few ops, such as `fused_add_tanh`.
std::string name_of(const Kernel& kernel);
/// One line for each step, with values named as the graph's printer does.
std::string to_string(const Schedule& schedule, const ir::Graph& graph);

}  // namespace pliant::passes
