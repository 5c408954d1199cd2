// The kernel IR: what a loop does for one element, free of sizes, addresses and any target.
// Equal bodies share their machine code, whichever graph they came from.
#pragma once

#include <string>
#include <vector>

#include "ir/scalar_ops.h"

namespace pliant::kernel {

/// A cursor is a pointer that advances with the loop. A body has at most this many.
constexpr size_t kMaxCursors = 32;

struct Instruction {
  enum class Code : uint8_t {
    Scalar,      // argument `slot`, an int64 or a float64
    Index,       // the position of cursor `slot` itself, as an int64
    Load,        // from cursor `slot`
    Apply,       // `op` on the operands
    Store,       // the operand, to cursor `slot`
    Accumulate,  // combines the operand into cursor `slot` with `op`
  };
  Code code;
  ir::DType dtype;
  ir::PointOp op = ir::PointOp::Copy;
  int slot = -1;
  std::vector<int> operands;  // positions of earlier instructions

  [[nodiscard]] bool writes() const { return code == Code::Store || code == Code::Accumulate; }
  /// A load or a write may have one more operand, which counts further elements. -1 if it has none.
  [[nodiscard]] int index() const {
    const bool has_one = has_cursor() && operands.size() > (writes() ? 1U : 0U);
    return has_one ? operands.back() : -1;
  }
  /// Whether it accumulates, and is no scatter.
  [[nodiscard]] bool reduces() const { return code == Code::Accumulate && index() < 0; }
  [[nodiscard]] bool has_cursor() const { return code != Code::Scalar && code != Code::Apply; }
};

/// Each cursor and each scalar belongs to one instruction, and they are numbered in order.
using Body = std::vector<Instruction>;

/// How a cursor moves along the innermost loop. Machine code is made for one choice per cursor.
enum class Stride : uint8_t { Still, Unit, Strided };

/// Two bits for each cursor.
class Variant {
 public:
  [[nodiscard]] Stride operator[](size_t cursor) const {
    return static_cast<Stride>((bits_ >> (2 * cursor)) & 3);
  }
  void set(size_t cursor, Stride step) {
    bits_ = (bits_ & ~(uint64_t{3} << (2 * cursor))) | uint64_t{static_cast<uint8_t>(step)}
                                                           << (2 * cursor);
  }
  [[nodiscard]] uint64_t bits() const { return bits_; }
  friend bool operator==(Variant, Variant) = default;

 private:
  uint64_t bits_ = 0;
};

/// Runs a body over `rows` x `columns` elements, both at least 1. Steps are in bytes.
using Function = void (*)(char* const* cursors, const int64_t* row_steps,
                          const int64_t* column_steps, const int64_t* scalars, int64_t rows,
                          int64_t columns);

/// The bits of the value that leaves an accumulator unchanged.
uint64_t identity(ir::PointOp op, ir::DType dtype);

/// Sets `count` accumulators to the identity.
void reset(ir::PointOp op, ir::DType dtype, void* data, int64_t count);

/// Combines `count` accumulators into as many others.
void combine(ir::PointOp op, ir::DType dtype, void* into, const void* from, int64_t count);

/// Roughly the cycles that a body takes for one vector of elements.
int cost(const Body& body);

std::string to_string(const Body& body);

}  // namespace pliant::kernel
