// Where the tokens of a batch are among the dimensions of a value, and where views take them.
#pragma once

#include "ir/graph.h"

namespace pliant::passes::padding {

using ir::Expr;
using ir::Sizes;
using ir::ValueId;

/// `count` sequences, each padded to `length` tokens.
struct Batch {
  Expr count, length;
  friend bool operator==(const Batch&, const Batch&) = default;
};

/// An index with this extent, which adds `step` to a coordinate for each of its own. Whatever else
/// shares that dimension, as heads may, is inside it.
struct Axis {
  int dim;
  Expr extent;
  Expr step = 1;

  [[nodiscard]] bool lies_at(const Axis& other) const {
    return dim == other.dim && step == other.step;
  }
  friend bool operator==(const Axis&, const Axis&) = default;
};

struct Tokens {
  Axis sequence;
  std::vector<Axis> positions;  // two in the scores of attention, and otherwise one

  [[nodiscard]] std::vector<Axis> axes() const;
  [[nodiscard]] bool use(int dim) const;
  /// The position that lies where this one does, or -1.
  [[nodiscard]] int find(const Axis& position) const;
  [[nodiscard]] Tokens only(size_t position) const { return {sequence, {positions[position]}}; }
  /// Whether there is one position, and the extents are just these.
  [[nodiscard]] bool are_rows_of(const Batch& batch) const;
  friend bool operator==(const Tokens&, const Tokens&) = default;
};

/// Those of `[count, length, ...]` or `[length, count, ...]`, or of the two merged in the order
/// given.
std::optional<Tokens> leading_tokens(const Sizes& sizes, const Batch& batch,
                                     bool is_sequence_first);

std::optional<Tokens> through_reshape(const Tokens& tokens, const Sizes& from, const Sizes& to);

struct Viewed {
  Tokens tokens;
  /// A view that broadcasts at run time keeps the tokens apart only if it has nothing to repeat.
  Expr condition;
};
std::optional<Viewed> through_view(const Tokens& tokens, const Sizes& from, const ir::IndexMap& map,
                                   const Sizes& to);

/// The dimensions of a value, cut so that each axis is one.
struct Split {
  Split(const Tokens& tokens, const Sizes& whole);

  Sizes sizes;
  ir::IndexMap map;  // into the whole
  int sequence = 0;
  std::vector<int> positions;
  std::vector<int>
      rest;  // for each dimension of the whole, what is left of it, if only a size of 1
};

}  // namespace pliant::passes::padding
