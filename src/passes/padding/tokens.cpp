#include "passes/padding/tokens.h"

#include <algorithm>
#include <cmath>

namespace pliant::passes::padding {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

/// The axes in one dimension, the outermost first.
std::vector<Axis*> sharing(Tokens& tokens, int dim) {
  std::vector<Axis*> found;
  if (tokens.sequence.dim == dim) found.push_back(&tokens.sequence);
  for (Axis& position : tokens.positions) {
    if (position.dim == dim) found.push_back(&position);
  }
  std::ranges::sort(found, std::greater(), [](const Axis* x) {
    return std::pair(magnitude(x->step), magnitude(x->extent));
  });
  return found;
}

/// What a size or a stride is when no variable size is 1, and so nothing is broadcast.
Expr unbroadcast(Expr e) { return e.kind() == shape::Kind::Select ? e.operands()[2] : e; }

/// Products of sizes that a check ties together need not look alike.
bool are_equal(Expr a, Expr b) {
  const Expr same = eq(a, b);
  return (same.is_constant() ? same : same.term()->scope->simplify(same)).is_true();
}

bool is_unit(Expr size) { return unbroadcast(size) == 1; }

/// The dimension of a view that takes over an axis which is alone in its own.
std::optional<int> follower(const Axis& axis, const Affine& source, const Sizes& to,
                            Expr& condition) {
  std::optional<int> found;
  for (size_t j = 0; j < to.size(); ++j) {
    if (source.strides[j] == 0 || to[j] == 1) continue;
    const bool is_alike = to[j] == axis.extent || to[j].kind() == shape::Kind::Broadcast ||
                          axis.extent.kind() == shape::Kind::Broadcast;
    if (is_unit(to[j])) {
      condition = condition && eq(to[j], 1);
    } else if (!found && is_alike && is_unit(source.strides[j])) {
      found = static_cast<int>(j);
      condition = condition && eq(to[j], axis.extent);
      if (source.strides[j] != 1)
        condition = condition && (eq(source.strides[j], 1) || eq(axis.extent, 1));
    } else {
      return std::nullopt;
    }
  }
  return source.offset == 0 ? found : std::nullopt;
}

bool follow(Axis& axis, Expr size, const Affine& source, const Sizes& to, Expr& condition) {
  if (axis.step == 1 && axis.extent == size) {
    const std::optional<int> j = follower(axis, source, to, condition);
    if (j) axis = {*j, to[*j]};
    return j.has_value();
  }
  for (size_t j = 0; j < to.size(); ++j) {
    const bool is_carried = source == Affine::unit(to.size(), j) && are_equal(to[j], size);
    if (!is_carried && (source.strides[j] != axis.step || to[j] != axis.extent)) continue;
    axis = {static_cast<int>(j), axis.extent, is_carried ? axis.step : 1};
    return true;
  }
  return false;
}

}  // namespace

std::vector<Axis> Tokens::axes() const {
  std::vector<Axis> all = positions;
  all.push_back(sequence);
  return all;
}

bool Tokens::use(int dim) const { return std::ranges::count(axes(), dim, &Axis::dim) > 0; }

int Tokens::find(const Axis& position) const {
  const auto it =
      std::ranges::find_if(positions, [&](const Axis& x) { return x.lies_at(position); });
  return it != positions.end() ? static_cast<int>(it - positions.begin()) : -1;
}

bool Tokens::are_rows_of(const Batch& batch) const {
  return positions.size() == 1 && Batch{sequence.extent, positions[0].extent} == batch;
}

std::optional<Tokens> leading_tokens(const Sizes& sizes, const Batch& batch,
                                     bool is_sequence_first) {
  const auto [count, length] = batch;
  if (sizes.size() > 2 && sizes[0] == count && sizes[1] == length)
    return Tokens{{0, count}, {{1, length}}};
  if (sizes.size() > 2 && sizes[0] == length && sizes[1] == count)
    return Tokens{{1, count}, {{0, length}}};
  if (sizes.size() < 2 || sizes[0] != count * length) return std::nullopt;
  return is_sequence_first ? Tokens{{0, count, length}, {{0, length}}}
                           : Tokens{{0, count}, {{0, length, count}}};
}

std::optional<Tokens> through_reshape(const Tokens& tokens, const Sizes& from, const Sizes& to) {
  // The axes are met in row-major order. `before` counts the elements outside the next one.
  Tokens moved = tokens;
  std::vector<std::pair<Axis*, Expr>> pending;
  for (size_t d = 0; d < from.size(); ++d) {
    Expr before = product(std::span(from).first(d));
    for (Axis* axis : sharing(moved, static_cast<int>(d))) {
      pending.emplace_back(axis, before);
      before = before * axis->extent;
    }
  }
  auto next = pending.begin();
  for (size_t j = 0; j < to.size(); ++j) {
    const Expr outside = product(std::span(to).first(j));
    const auto first = next;
    Expr taken = 1;
    for (; next != pending.end() && next->second == outside * taken && taken != to[j]; ++next)
      taken = taken * next->first->extent;
    if (next == first) continue;
    Expr step = std::llround(magnitude(to[j]) / magnitude(taken));
    if (taken * step != to[j]) return std::nullopt;
    for (auto it = next; it-- != first; step = step * it->first->extent)
      *it->first = {static_cast<int>(j), it->first->extent, step};
  }
  return next == pending.end() ? std::optional(moved) : std::nullopt;
}

std::optional<Viewed> through_view(const Tokens& tokens, const Sizes& from, const IndexMap& map,
                                   const Sizes& to) {
  Viewed viewed{tokens, Expr::boolean(true)};
  const auto move = [&](Axis& axis) {
    const int dim = axis.dim;
    if (!follow(axis, from[dim], map.dims[dim], to, viewed.condition)) return false;
    // As in a diagonal, which takes other features from each token.
    return std::ranges::count_if(map.dims,
                                 [&](const Affine& x) { return x.strides[axis.dim] != 0; }) == 1;
  };
  const bool moves =
      move(viewed.tokens.sequence) && std::ranges::all_of(viewed.tokens.positions, move);
  return moves && viewed.condition.hint() != 0 ? std::optional(viewed) : std::nullopt;
}

Split::Split(const Tokens& tokens, const Sizes& whole) : positions(tokens.positions.size()) {
  Tokens own = tokens;
  std::vector<std::pair<size_t, Expr>> steps;
  for (size_t d = 0; d < whole.size(); ++d) {
    Expr left = whole[d];
    for (const Axis* axis : sharing(own, static_cast<int>(d))) {
      (axis == &own.sequence ? sequence : positions[axis - own.positions.data()]) =
          static_cast<int>(sizes.size());
      sizes.push_back(axis->extent);
      steps.emplace_back(d, left = axis->step);
    }
    rest.push_back(static_cast<int>(sizes.size()));
    sizes.push_back(left);
    steps.emplace_back(d, left == 1 ? 0 : 1);
  }
  map = {sizes.size(), std::vector(whole.size(), Affine::zero(sizes.size()))};
  for (size_t i = 0; i < steps.size(); ++i) map.dims[steps[i].first].strides[i] = steps[i].second;
}

}  // namespace pliant::passes::padding
