// The normal form of integers: a constant plus multiples of distinct monomials, in a fixed order.
#pragma once

#include <optional>
#include <utility>

#include "shape/expr.h"

namespace pliant::shape {

struct Polynomial {
  std::vector<std::pair<Expr, int64_t>> terms;  // a monomial is an atom or a product of atoms
  int64_t constant = 0;

  static Polynomial of(Expr e);
  [[nodiscard]] Expr to_expr() const;
  /// The greatest common divisor of the coefficients of the monomials.
  [[nodiscard]] int64_t content() const;
};

Expr add_integers(Expr a, Expr b);
Expr multiply_integers(Expr a, Expr b);

/// Finds a non-zero `q` for which `e - q * divisor` is simpler than `e`.
std::optional<Expr> find_quotient(Expr e, Expr divisor);

}  // namespace pliant::shape
