#include "shape/rules.h"

#include <array>
#include <map>

#include "shape/polynomial.h"

namespace pliant::shape {
namespace {

using Op = Pattern::Op;
using P = const Pattern&;

Pattern operator+(P a, P b) { return {Op::Add, 0, {a, b}}; }
Pattern operator*(P a, P b) { return {Op::Mul, 0, {a, b}}; }
Pattern operator/(P a, P b) { return {Op::FloorDiv, 0, {a, b}}; }
Pattern operator%(P a, P b) { return {Op::Mod, 0, {a, b}}; }
Pattern operator!=(P a, P b) { return {Op::Ne, 0, {a, b}}; }
Pattern operator<=(P a, P b) { return {Op::Le, 0, {a, b}}; }
Pattern operator<(P a, P b) { return {Op::Lt, 0, {a, b}}; }
Pattern operator&&(P a, P b) { return {Op::And, 0, {a, b}}; }
Pattern least(P a, P b) { return {Op::Min, 0, {a, b}}; }
Pattern most(P a, P b) { return {Op::Max, 0, {a, b}}; }

std::vector<Rule> make_rules() {
  const Pattern a(Op::Variable, 'a');
  const Pattern b(Op::Variable, 'b');
  const Pattern m(Op::Variable, 'm');
  const Pattern n(Op::Variable, 'n');
  // clang-format off
  return {
      {"divide-by-one",   a / 1,                  a,           {}},
      {"divide-zero",     0 / n,                  0,           {}},
      {"split-quotient",  (a * n + b) / n,        a + b / n,   n != 0},
      {"small-quotient",  a / n,                  0,           0 <= a && a < n},
      {"nested-quotient", a / m / n,              a / (m * n), 0 < m && 0 < n},
      {"modulo-one",      a % 1,                  0,           {}},
      {"modulo-of-zero",  0 % n,                  0,           {}},
      {"drop-multiple",   (a * n + b) % n,        b % n,       {}},
      {"small-remainder", a % n,                  a,           0 <= a && a < n},
      {"ordered-min",     least(a, b),            a,           a <= b},
      {"ordered-max",     most(a, b),             b,           a <= b},
      {"looser-min",      least(least(a, m), n),  least(a, n), n <= m},
      {"looser-max",      most(most(a, m), n),    most(a, n),  m <= n},
  };
  // clang-format on
}

using Bindings = std::map<int, Expr>;

bool match(P pattern, Expr e, Bindings& bound);

/// The second operand is matched first, which binds the `n` of `a * n + b`.
bool match_pair(P pattern, Expr a, Expr b, Bindings& bound) {
  Bindings trial = bound;
  if (!match(pattern.operands[1], b, trial) || !match(pattern.operands[0], a, trial)) return false;
  bound = std::move(trial);
  return true;
}

bool match(P pattern, Expr e, Bindings& bound) {
  const auto binary = [&](Kind kind, bool commutes) {
    if (e.kind() != kind) return false;
    const auto operands = e.operands();
    return match_pair(pattern, operands[0], operands[1], bound) ||
           (commutes && match_pair(pattern, operands[1], operands[0], bound));
  };
  switch (pattern.op) {
    case Op::Variable: return bound.try_emplace(pattern.value, e).first->second == e;
    case Op::Literal: return e == pattern.value;
    case Op::FloorDiv: return binary(Kind::FloorDiv, false);
    case Op::Min: return binary(Kind::Min, true);
    case Op::Max: return binary(Kind::Max, true);
    case Op::Add: {  // a * n + b, by polynomial division
      P multiple = pattern.operands[0];
      const Expr divisor = bound.at(multiple.operands[1].value);
      const auto quotient = find_quotient(e, divisor);
      return quotient && match(multiple.operands[0], *quotient, bound) &&
             match(pattern.operands[1], e - *quotient * divisor, bound);
    }
    default: return false;
  }
}

Expr build(P pattern, const Bindings& bound) {
  if (pattern.op == Op::Variable) return bound.at(pattern.value);
  if (pattern.op == Op::Literal) return pattern.value;
  const Expr a = build(pattern.operands[0], bound);
  const Expr b = build(pattern.operands[1], bound);
  switch (pattern.op) {
    case Op::Add: return a + b;
    case Op::Mul: return a * b;
    case Op::FloorDiv: return floordiv(a, b);
    case Op::Mod: return mod(a, b);
    case Op::Min: return min(a, b);
    case Op::Max: return max(a, b);
    case Op::Ne: return ne(a, b);
    case Op::Le: return le(a, b);
    case Op::Lt: return lt(a, b);
    default: return a && b;
  }
}

/// A rule's result is rewritten in turn, which could go all the way down a long chain of `min`.
class Nesting {
 public:
  Nesting() { ++depth; }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth; }
  static bool is_too_deep() { return depth >= kMaxDepth; }

 private:
  static constexpr int kMaxDepth = 32;
  static inline thread_local int depth = 0;
};

std::optional<Expr> try_rule(const Rule& rule, Expr a, Expr b) {
  try {
    Bindings bound;
    if (!match_pair(rule.from, a, b, bound)) return std::nullopt;
    if (rule.when && !build(*rule.when, bound).is_true()) return std::nullopt;
    return build(rule.to, bound);
  } catch (const Unrepresentable&) {
    return std::nullopt;  // the expression as written may still fit
  }
}

}  // namespace

std::span<const Rule> rules() {
  static const std::vector<Rule> table = make_rules();
  return table;
}

std::optional<Expr> rewrite(Op op, Expr a, Expr b) {
  if (Nesting::is_too_deep()) return std::nullopt;
  const Nesting nesting;
  for (const Rule& rule : rules()) {
    if (rule.from.op != op) continue;
    if (auto result = try_rule(rule, a, b)) return result;
    if (op != Op::Min && op != Op::Max) continue;
    if (auto result = try_rule(rule, b, a)) return result;
  }
  return std::nullopt;
}

std::string to_string(const Pattern& pattern) {
  static constexpr std::array kNames = {"",    "",    "add", "mul", "floordiv", "mod",
                                        "min", "max", "ne",  "le",  "lt",       "both"};
  if (pattern.op == Op::Variable) return {static_cast<char>(pattern.value)};
  if (pattern.op == Op::Literal) return std::to_string(pattern.value);
  return std::string(kNames[static_cast<size_t>(pattern.op)]) + "(" +
         to_string(pattern.operands[0]) + ", " + to_string(pattern.operands[1]) + ")";
}

}  // namespace pliant::shape
