#include "ir/layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "shape/walk.h"

namespace pliant::ir {

using shape::Kind;

namespace {

/// Works out `combine(e, value)` from the leaves up, where `value` gives the result for an operand.
/// Only sums, products and selects are looked into, and each of them once.
template <class T, class Combine>
T fold(Expr root, const Combine& combine) {
  std::unordered_map<Expr, T> known;
  const auto is_leaf = [](Expr e) {
    return e.kind() != Kind::Sum && e.kind() != Kind::Product && e.kind() != Kind::Select;
  };
  const std::function<T(Expr)> value = [&](Expr e) {
    return is_leaf(e) ? combine(e, value) : known.at(e);
  };
  if (std::ranges::all_of(root.operands(), is_leaf)) return combine(root, value);
  shape::walk(
      root, [&](Expr e) { return is_leaf(e) || known.contains(e); },
      [&](Expr e) { known.emplace(e, combine(e, value)); });
  return value(root);
}

}  // namespace

Affine Affine::unit(size_t rank, size_t dim) {
  Affine result = zero(rank);
  result.strides[dim] = 1;
  return result;
}

IndexMap IndexMap::identity(size_t rank) { return following(rank, contiguous_order(rank)); }

IndexMap IndexMap::following(size_t rank, const std::vector<int>& coordinates) {
  IndexMap map{.rank = rank};
  for (const int i : coordinates)
    map.dims.push_back(i < 0 ? Affine::zero(rank) : Affine::unit(rank, i));
  return map;
}

Affine compose(const Affine& outer, const IndexMap& inner) {
  Affine result{outer.offset, Sizes(inner.rank)};
  const auto add = [](Expr& total, Expr a, Expr b) {
    if (a != 0 && b != 0) total = total + a * b;
  };
  for (size_t d = 0; d < inner.dims.size(); ++d) {
    add(result.offset, outer.strides[d], inner.dims[d].offset);
    for (size_t i = 0; i < inner.rank; ++i) {
      add(result.strides[i], outer.strides[d], inner.dims[d].strides[i]);
    }
  }
  return result;
}

IndexMap compose(const IndexMap& outer, const IndexMap& inner) {
  IndexMap result{.rank = inner.rank};
  for (const Affine& dim : outer.dims) result.dims.push_back(compose(dim, inner));
  return result;
}

IndexMap broadcast_map(const Sizes& from, const Sizes& to) {
  IndexMap map{to.size(), std::vector(from.size(), Affine::zero(to.size()))};
  for (size_t d = 0, i = to.size() - from.size(); d < from.size(); ++d, ++i) {
    map.dims[d].strides[i] = from[d] == to[i] ? Expr(1) : select(eq(from[d], 1), 0, 1);
  }
  return map;
}

Expr is_broadcast(Expr stride) {
  return fold<Expr>(stride, [](Expr e, const auto& is_zero) {
    const auto operands = e.operands();
    if (e.kind() == Kind::Select && operands[1] == 0) return operands[0];
    const bool is_sum = e.kind() == Kind::Sum && e.term()->coefficients.back() == 0;
    Expr condition = Expr::boolean(is_sum);
    if (!is_sum && e.kind() != Kind::Product) return condition;
    for (const Expr part : operands)
      condition = is_sum ? condition && is_zero(part) : condition || is_zero(part);
    return condition;
  });
}

namespace {

/// If one dimension alone differs, then its parts multiply up to it, whether or not that shows.
std::optional<IndexMap> split_one(const Sizes& from, const Sizes& to) {
  const auto dim = static_cast<size_t>(std::ranges::mismatch(from, to).in1 - from.begin());
  if (to.size() <= from.size() || dim == from.size()) return std::nullopt;
  const size_t last = dim + to.size() - from.size();
  if (!std::ranges::equal(std::span(from).subspan(dim + 1), std::span(to).subspan(last + 1)))
    return std::nullopt;
  std::vector<int> coordinates = contiguous_order(from.size());
  for (size_t d = dim; d < from.size(); ++d) coordinates[d] += static_cast<int>(last - dim);
  IndexMap map = IndexMap::following(to.size(), coordinates);
  for (size_t i = last; i > dim; --i)
    map.dims[dim].strides[i - 1] = map.dims[dim].strides[i] * to[i];
  return map;
}

}  // namespace

std::optional<IndexMap> split_map(const Sizes& from, const Sizes& to) {
  IndexMap map{to.size(), std::vector(from.size(), Affine::zero(to.size()))};
  size_t next = to.size();
  for (size_t d = from.size(); d-- > 0;) {
    for (Expr covered = 1; covered != from[d]; covered = covered * to[next]) {
      if (next == 0) return split_one(from, to);
      if (to[--next] != 1) map.dims[d].strides[next] = covered;
    }
  }
  if (shape::product(std::span(to).first(next)) != 1) return std::nullopt;
  return map;
}

Order contiguous_order(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Affine layout_of(const Packing& packing, const Sizes& sizes) {
  Affine layout = Affine::zero(sizes.size());
  Expr inner = 1;
  Expr end = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    const int d = packing.order[i];
    switch (packing.is_dense() ? Spacing::Packed : packing.spacing[d]) {
      case Spacing::Repeated: continue;
      case Spacing::Packed: inner = end; break;
      case Spacing::Gapped: inner = end + packing.gaps[d]; break;
      case Spacing::Overlapping: inner = inner + packing.gaps[d]; break;
    }
    layout.strides[d] = inner;
    end = inner * sizes[d];
  }
  return layout;
}

double magnitude(Expr root) {
  return fold<double>(root, [](Expr e, const auto& of) -> double {
    constexpr double kLarge = 4096;
    const auto operands = e.operands();
    switch (e.kind()) {
      case Kind::Constant: return std::abs(static_cast<double>(e.hint()));
      case Kind::Select: return std::max(of(operands[1]), of(operands[2]));
      case Kind::Product: {
        double total = 1;
        for (const Expr factor : operands) total *= of(factor);
        return total;
      }
      case Kind::Sum: {
        double total = of(e.term()->coefficients.back());
        for (size_t i = 0; i < operands.size(); ++i)
          total += of(operands[i]) * of(e.term()->coefficients[i]);
        return total;
      }
      default: return kLarge;
    }
  });
}

Order pointwise_order(const Sizes& sizes, const std::vector<std::vector<Expr>>& strides) {
  // Positive if `a` belongs outside `b`, and zero if no operand can tell.
  const auto compare = [&](int a, int b) {
    if (sizes[a] == 1 || sizes[b] == 1) return 0;
    for (const std::vector<Expr>& operand : strides) {
      const double x = magnitude(operand[a]);
      const double y = magnitude(operand[b]);
      if (x != 0 && y != 0 && x != y) return x > y ? 1 : -1;
    }
    return 0;
  };
  // The relation is not transitive, so the result depends on the sort: TensorIterator's is by
  // insertion, innermost first, and passes over the pairs that it cannot tell apart.
  Order order = contiguous_order(sizes.size());
  const int rank = static_cast<int>(order.size());
  for (int start = rank - 2; start >= 0; --start) {
    for (int moving = start, other = start + 1; other < rank; ++other) {
      const int relation = compare(order[other], order[moving]);
      if (relation < 0) break;
      if (relation > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  return order;
}

std::optional<Affine> reshape_layout(const Affine& layout, const Sizes& from, const Sizes& to,
                                     const Oracle& holds) {
  if (const auto map = split_map(from, to)) return compose(layout, *map);
  if (holds(eq(shape::product(from), 0))) return layout_of({contiguous_order(to.size())}, to);

  // A run of dimensions that follow each other in memory may be cut up in any way. It stops at the
  // first run that does not fit, so that it asks no more than it must.
  Affine result{layout.offset, Sizes(to.size(), 1)};
  size_t next = to.size();
  Expr stride = 1;
  Expr length = 1;
  const auto cut_run = [&](bool is_last) {
    for (Expr covered = 1; is_last ? next > 0 : !holds(eq(covered, length));
         covered = covered * to[next]) {
      if (next == 0) return false;
      result.strides[--next] = stride * covered;
    }
    return true;
  };
  for (size_t d = from.size(); d-- > 0;) {
    const Expr continues =
        length == 1 ? Expr::boolean(false) : eq(layout.strides[d], stride * length);
    if (!continues.is_true() && holds(eq(from[d], 1))) continue;
    if (!holds(continues)) {
      if (!cut_run(false)) return std::nullopt;
      stride = layout.strides[d];
      length = 1;
    }
    length = length * from[d];
  }
  cut_run(true);  // the sizes multiply up, so it takes all that is left
  return result;
}

Expr is_packed(const Affine& layout, const Sizes& sizes, const Order& order) {
  const Affine packed = layout_of({order}, sizes);
  Expr all = Expr::boolean(true);
  for (size_t d = 0; d < sizes.size(); ++d) {
    all = all && (eq(layout.strides[d], packed.strides[d]) || eq(sizes[d], 1));
  }
  return all || eq(shape::product(sizes), 0);
}

std::string to_string(const Affine& affine) {
  std::string text;
  for (size_t i = 0; i < affine.strides.size(); ++i) {
    const Expr stride = affine.strides[i];
    if (stride == 0) continue;
    text += (text.empty() ? "i" : " + i") + std::to_string(i);
    if (stride == 1) continue;
    text +=
        stride.kind() == Kind::Sum ? " * (" + to_string(stride) + ")" : " * " + to_string(stride);
  }
  if (text.empty()) return to_string(affine.offset);
  return affine.offset == 0 ? text : text + " + " + to_string(affine.offset);
}

std::string to_string(const IndexMap& map) {
  std::string text;
  for (const Affine& dim : map.dims) text += (text.empty() ? "" : ", ") + to_string(dim);
  return "[" + text + "]";
}

}  // namespace pliant::ir
