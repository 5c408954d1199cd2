// A kernel for a GPU, free of sizes and addresses. One piece of code serves every size, stride and
// alignment, and equal grids share it.
//
// The outer loops are rows. A team of threads takes one row through all the nests, with a barrier
// after each. The size of a team is a power of two that each launch chooses, and a block holds as
// many teams as fit. The blocks along y share the inner loops of a single nest.
#pragma once

#include "kernel/body.h"

namespace pliant::kernel {

struct Grid {
  static constexpr int kLogThreads = 8;
  static constexpr int kThreads = 1 << kLogThreads;  // of a block
  /// Of shared memory, through which warps combine their totals. Scratch may have the rest.
  static constexpr int kExchangeBytes = 8 * kThreads;
  static constexpr int kWidestAccess = 16;  // bytes

  /// The position of a parameter, each of which has 64 bits, or one of these two numbers.
  using Argument = int;
  static constexpr Argument kZero = -1;
  static constexpr Argument kOne = -2;
  // Every grid begins with these.
  static constexpr Argument kRows = 0;
  static constexpr Argument kLogTeam = 1;   // all of a block, if there are no loops over rows
  static constexpr Argument kRowBytes = 2;  // of scratch in shared memory

  struct Cursor {
    /// An address; or the bytes from the start of the row's scratch; or an index's first value.
    Argument start;
    bool is_scratch = false;
    std::vector<Argument> strides;  // in elements, for the rows and then the inner loops
  };

  /// A reduction is over all the inner loops, and stores its total. The total of the blocks at `y`
  /// goes `y * rows` elements further.
  struct Nest {
    Body body;
    std::vector<Argument> extents;  // of the inner loops
    Argument elements;              // their product
    /// So many vectors come first, and the other elements go one by one. A vector needs cursors
    /// that move as `variant` says, and aligned addresses for those that move by one.
    Argument vectors = kZero;
    int lanes = 1;
    Variant variant;
    std::vector<Cursor> cursors;
    std::vector<Argument> scalars;
  };

  std::vector<Argument> row_extents;
  bool rows_are_adjacent = false;  // so neighbouring threads are in different teams
  std::vector<Nest> nests;
  int arguments = 3;
};

/// How many elements a thread should take at a time.
int lanes_for(const Body& body);

/// Of the address of a vector, in bytes.
inline int vector_alignment(ir::DType dtype, int lanes) {
  return std::min(bytes(dtype) * lanes, Grid::kWidestAccess);
}

std::string to_string(const Grid& grid);

}  // namespace pliant::kernel
