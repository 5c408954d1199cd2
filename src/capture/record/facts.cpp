#include "capture/record/facts.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace pliant::capture {

using Kind = ir::Check::Kind;

Sizes Facts::simplify(Sizes list) const {
  for (Expr& e : list) e = simplify(e);
  return list;
}

ir::Check* Facts::find_check(Expr condition) {
  const auto checks = std::views::reverse(graph_.checks);
  const auto it = std::ranges::find(checks, condition, &ir::Check::condition);
  return it != checks.end() ? &*it : nullptr;
}

bool Facts::guard(Expr condition, bool is_for_layout) {
  condition = simplify(condition);
  const bool holds = condition.hint() != 0;
  if (!holds) condition = !condition;
  if (condition.is_constant()) return holds;
  if (const auto [known, is_new] = guarded_.try_emplace(condition, is_for_layout); !is_new) {
    if (is_for_layout || !std::exchange(known->second, false)) return holds;
    if (ir::Check* check = find_check(condition)) check->is_for_layout = false;
    return holds;
  }
  if (!can_guard(condition))
    throw Refusal("the backward depends on whether " + to_string(condition));
  branched_on_data_ |= !is_known_on_entry(condition);
  graph_.checks.push_back({condition, Kind::Branch, where_(), false, is_for_layout});
  return holds;
}

void Facts::require(Expr condition, Kind kind) {
  condition = simplify(condition);
  if (condition.hint() == 0) throw Decline();
  if (condition.is_constant()) return;
  if (condition.kind() == shape::Kind::And) {
    for (const Expr part : condition.operands()) require(part, kind);
    return;
  }
  // A check moves up to where its symbols are known. If that is above a branch, then its failure
  // may only mean that the call takes the other side.
  if (kind == Kind::Error && (branched_on_data_ || in_backward())) kind = Kind::Branch;
  graph_.checks.push_back({condition, kind, where_(), true});
  graph_.scope->assume(condition);
}

Expr Facts::specialize(Expr e) {
  const Expr value = Expr::constant(e.type(), e.hint());
  if (tentative > 0 && !simplify(e).is_constant()) throw KeepWhole();
  if (e.type() == shape::Type::Float && std::isnan(value.real_hint())) {
    guard(eq(e, e));
    return value;
  }
  if (e.type() == shape::Type::Float && value.real_hint() == 0) {
    guard(lt(float_op(shape::Kind::FloatDiv, {1, e}), 0));  // which zero
  }
  const Expr same = eq(simplify(e), value);
  guard(same);
  if (ir::Check* check = same.is_constant() ? nullptr : find_check(same)) check->is_assumed = true;
  graph_.scope->assume(same);
  return value;
}

Sizes Facts::broadcast(const Sizes& a, const Sizes& b) {
  Sizes result = a.size() >= b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Expr x = simplify(a[a.size() - back]);
    const Expr y = simplify(b[b.size() - back]);
    Expr& size = result[result.size() - back];
    size = shape::broadcast(x, y);
    if (size == x || size == y) continue;
    require(eq(x, y) || eq(x, 1) || eq(y, 1));
    if (proves(ne(y, 1))) size = y;
    if (proves(ne(x, 1))) size = x;
  }
  return simplify(result);
}

void Facts::require_broadcasts_to(const Sizes& from, const Sizes& to) {
  if (from.size() > to.size()) throw Decline();
  for (size_t d = 0, i = to.size() - from.size(); d < from.size(); ++d, ++i)
    require(eq(from[d], to[i]) || eq(from[d], 1));
}

Sizes Facts::infer_sizes(Sizes sizes, Expr elements) {
  Expr known = 1;
  Expr* open = nullptr;
  for (Expr& size : sizes) {
    if (open == nullptr && size.hint() == -1) {
      specialize(size);
      open = &size;
      continue;
    }
    require(ge(size, 0), Kind::Branch);
    known = known * size;
  }
  if (open != nullptr) {
    require(ne(known, 0));
    *open = floordiv(simplify(elements), simplify(known));
    known = known * *open;
  }
  require(eq(known, elements));
  return simplify(sizes);
}

}  // namespace pliant::capture
