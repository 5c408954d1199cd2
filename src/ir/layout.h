// Where the elements of a tensor lie: index maps, strides and dimension orders, all symbolic.
#pragma once

#include <optional>

#include "shape/expr.h"

namespace pliant::ir {

using shape::Expr;
using Sizes = std::vector<Expr>;
using Order = std::vector<int>;  // dimensions, from the outermost in memory to the innermost

/// `offset + strides[0] * i0 + strides[1] * i1 + ...`
struct Affine {
  Expr offset;
  std::vector<Expr> strides;

  static Affine zero(size_t rank) { return {0, Sizes(rank)}; }
  static Affine unit(size_t rank, size_t dim);
  friend bool operator==(const Affine&, const Affine&) = default;
};

/// Takes an index with `rank` coordinates to an index of a source.
struct IndexMap {
  size_t rank = 0;
  std::vector<Affine> dims;  // one for each dimension of the source

  static IndexMap identity(size_t rank);
  /// Source dimension `d` follows coordinate `coordinates[d]`, or stays at 0 if that is -1.
  static IndexMap following(size_t rank, const std::vector<int>& coordinates);
  friend bool operator==(const IndexMap&, const IndexMap&) = default;
};

Affine compose(const Affine& outer, const IndexMap& inner);
IndexMap compose(const IndexMap& outer, const IndexMap& inner);

/// Reads a source as if it had sizes `to`. A size that may or may not be 1 gets a run-time stride.
IndexMap broadcast_map(const Sizes& from, const Sizes& to);
/// The condition under which such a run-time stride makes this one 0.
Expr is_broadcast(Expr stride);

/// The map of a reshape that only splits dimensions, or adds and removes ones of size 1.
std::optional<IndexMap> split_map(const Sizes& from, const Sizes& to);

/// How a dimension's stride relates to those inside it.
enum class Spacing : uint8_t {
  Packed,       // it starts where they end
  Repeated,     // zero
  Gapped,       // past their end, by the gap
  Overlapping,  // short of their end: the next inner stride, plus the gap
};

/// A family of strides: one for each choice of sizes and gaps.
struct Packing {
  Order order;
  std::vector<Spacing> spacing;  // by dimension; empty if all are packed
  std::vector<Expr> gaps;        // by dimension; a symbol where the spacing has a gap
  /// Of an input: a symbol for `aten::unit_stride_code`, which guards may mention.
  Expr unit_strides;

  [[nodiscard]] bool is_dense() const { return spacing.empty(); }
};

Order contiguous_order(size_t rank);
Affine layout_of(const Packing& packing, const Sizes& sizes);

/// The order that torch gives the result of a pointwise op on operands with these strides, when
/// every variable size is large. Earlier operands take precedence.
Order pointwise_order(const Sizes& sizes, const std::vector<std::vector<Expr>>& strides);

/// Roughly the value of an expression when every variable size is large.
double magnitude(Expr root);

/// Answers a question about sizes, by proving it or by recording it as a guard.
using Oracle = std::function<bool(Expr)>;
inline bool provable(Expr condition) { return condition.is_true(); }

/// The strides that show the same memory with sizes `to`, if there are any.
std::optional<Affine> reshape_layout(const Affine& layout, const Sizes& from, const Sizes& to,
                                     const Oracle& holds = provable);

/// The condition for the elements to lie in `order` without gaps.
Expr is_packed(const Affine& layout, const Sizes& sizes, const Order& order);

std::string to_string(const Affine& affine);
std::string to_string(const IndexMap& map);

}  // namespace pliant::ir
