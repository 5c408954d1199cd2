// The micro-kernels that matrix products are made of. Each is a tile that fits the vector
// registers, and a call runs a strip of them. Sizes and strides are arguments, so the set is small.
#pragma once

#include <compare>

#include "ir/scalar_ops.h"

namespace pliant::kernel {

/// What a processor offers to a tile.
struct Registers {
  int bits = 128;
  int count = 16;
  bool has_fma = false;
};

struct Tile {
  enum class Kind : uint8_t {
    /// C = A B by outer products. A has any strides, and a row of B is `width` whole vectors.
    Outer,
    /// C = A B by inner products, where the rows of A and the `width` columns of B are contiguous
    /// and at least one vector deep.
    Dot,
    /// Turns contiguous columns of B, at least kChunkBytes deep, into rows of C one vector wide.
    Transpose,
  };
  Kind kind;
  ir::DType dtype;
  int height = 1;
  int width = 1;

  friend auto operator<=>(const Tile&, const Tile&) = default;
};

constexpr int kMaxTileHeight = 6;
constexpr int kMaxTileWidth = 4;
constexpr int kDotWidth = 4;
constexpr int kMaxVectorBytes = 64;
/// Shuffles are cheap only within this much of a vector.
constexpr int kChunkBytes = 16;

/// Every field takes eight bytes. Strides count elements.
struct Strip {
  const void* a;
  const void* b;
  void* c;
  int64_t a_row_stride;
  int64_t a_column_stride;
  int64_t b_stride;  // the one that is not 1
  int64_t c_stride;
  int64_t depth;   // at least 1
  int64_t count;   // of tiles side by side, at least 1
  int64_t b_step;  // from one tile to the next
  // A tile that is too large repeats the last row of A and C, and the last contiguous column of B.
  // The rows of C must have room for the whole width.
  int64_t rows;
  int64_t columns;
  int64_t accumulate;  // whether to add to C
  double scale;        // of the product
  // Memory that a later strip will read, and that this one fetches into cache. It need not exist.
  const void* ahead;
  int64_t ahead_step;  // from one tile to the next
  int64_t ahead_pace;  // in bytes, for each element of the depth
};

using TileFunction = void (*)(const Strip*);

/// The largest tiles whose sums and operands all stay in registers.
struct Tiling {
  constexpr Tiling(Registers registers, ir::DType dtype)
      : lanes(registers.bits / 8 / bytes(dtype)),
        outer_width(registers.count >= 32 ? kMaxTileWidth : 2),
        // Each row holds a vector of A beside its sums. B takes one more, and so does a product.
        dot_height((registers.count - (registers.has_fma ? 1 : 2)) / (kDotWidth + 1)) {}

  int lanes;
  int outer_width;
  int dot_height;
};

}  // namespace pliant::kernel
