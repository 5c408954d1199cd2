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
  bool has_bf16_pairs = false;  // an instruction for a product of such Elements
  bool has_int8_quads = false;
};

/// What B is made of. A tile widens it in registers, to the type that A has. A pair or a quad is a
/// run along the depth, and its product is a sum. A's quads are unsigned.
enum class Element : uint8_t { F32, F64, F16, BF16, I8, BF16Pair, I8Pair, I16Pair, I8Quad };
constexpr size_t kElements = 9;

constexpr Element widened(Element element) {
  if (element == Element::I8Pair) return Element::I16Pair;
  return element >= Element::F16 && element <= Element::I8 ? Element::F32 : element;
}

/// A type of the same size, which for a single number is its own.
constexpr ir::DType dtype_of(Element element) {
  using enum ir::DType;
  return std::array{F32, F64, F16, BF16, I8, F32, I16, I32, I32}[static_cast<size_t>(element)];
}

/// The type of C.
constexpr ir::DType sums_of(Element element) { return dtype_of(widened(element)); }

struct Tile {
  enum class Kind : uint8_t {
    /// C = A B by outer products. A has any strides, and a row of B is `width` whole vectors.
    Outer,
    /// C = A B by inner products, where the rows of A and the `width` columns of B are contiguous
    /// and at least one vector deep.
    Dot,
    /// Turns contiguous columns of B, whose depth fills kChunkBytes of C, into rows of C one vector
    /// wide.
    Transpose,
  };
  Kind kind;
  Element element;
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
  double scale;        // of a product of floats
  // Memory that a later strip will read, and that this one fetches into cache. It need not exist.
  const void* ahead;
  int64_t ahead_step;  // in bytes, from one tile to the next
  int64_t ahead_pace;  // in bytes, for each element of the depth
  int64_t ahead_gap;   // in bytes, to a second stream that an Outer tile fetches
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
