// Rewrite rules for the integer operations that are not polynomial. They are data, so that the
// tests can hand each one to z3.
#pragma once

#include <optional>
#include <string_view>

#include "shape/expr.h"

namespace pliant::shape {

struct Pattern {
  enum class Op : uint8_t { Variable, Literal, Add, Mul, FloorDiv, Mod, Min, Max, Ne, Le, Lt, And };

  Pattern(int literal) : op(Op::Literal), value(literal) {}  // NOLINT(google-explicit-constructor)
  Pattern(Op op, int value, std::vector<Pattern> operands = {})
      : op(op), value(value), operands(std::move(operands)) {}

  Op op;
  int value;  // the literal, or the variable's letter
  std::vector<Pattern> operands;
};

struct Rule {
  std::string_view name;
  Pattern from;
  Pattern to;
  std::optional<Pattern> when;
};

/// Each rule removes an operation or shrinks its first operand, so rewriting ends.
std::span<const Rule> rules();

/// The result of the first rule that applies to `op(a, b)`.
std::optional<Expr> rewrite(Pattern::Op op, Expr a, Expr b);

/// In prefix form: `floordiv(add(a, b), 2)`.
std::string to_string(const Pattern& pattern);

}  // namespace pliant::shape
