// The one way to look through an expression, in time linear in its distinct terms.
#pragma once

#include <utility>
#include <vector>

#include "shape/expr.h"

namespace pliant::shape {

/// Calls `visit` on `root` and on what it is made of, operands first, passing over whatever
/// `is_done`. A visit must leave its expression done, so that a shared term is visited once.
template <class IsDone, class Visit>
void walk(Expr root, const IsDone& is_done, const Visit& visit) {
  if (is_done(root)) return;
  std::vector<std::pair<Expr, size_t>> path = {{root, 0}};  // each with its next operand
  while (!path.empty()) {
    const Expr e = path.back().first;
    if (const size_t next = path.back().second++; next == e.operands().size()) {
      path.pop_back();
      visit(e);
    } else if (!is_done(e.operands()[next])) {
      path.emplace_back(e.operands()[next], 0);
    }
  }
}

}  // namespace pliant::shape
