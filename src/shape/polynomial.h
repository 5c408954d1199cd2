// The normal form of integers: a constant plus multiples of distinct monomials, in a fixed order.
//
// A sum that has grown unwieldy is not multiplied out any further, and counts as an atom. Values
// stay right, and only some equalities go unproved.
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
  /// `*this + other * scale`.
  [[nodiscard]] Polynomial plus(const Polynomial& other, int64_t scale = 1) const;
  /// The greatest common divisor of the coefficients of the monomials.
  [[nodiscard]] int64_t content() const;
};

/// `a + b * scale`.
Expr add_integers(Expr a, Expr b, int64_t scale = 1);
Expr multiply_integers(Expr a, Expr b);
/// The sum of each operand times its coefficient, and of the last coefficient.
Expr weighted_sum(std::span<const Expr> operands, std::span<const int64_t> coefficients);

/// Finds a non-zero `q` for which `e - q * divisor` is simpler than `e`.
std::optional<Expr> find_quotient(Expr e, Expr divisor);

}  // namespace pliant::shape
