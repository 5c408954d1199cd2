#include "shape/polynomial.h"

#include <algorithm>
#include <numeric>

#include "shape/arithmetic.h"
#include "shape/scope.h"

namespace pliant::shape {
namespace {

constexpr size_t kMaxTerms = 1024;  // of a sum that is added to, and of a product multiplied out
constexpr size_t kMaxDegree = 64;   // past this, only powers of 0, 1 and -1 fit

/// Whether a sum is too long to copy into each that follows from it, or its terms cancel ever more,
/// as in a loop over `n = 2 * n - max(n - 1, 0)`, so that they would overflow long before its
/// value.
bool is_unwieldy(Expr e) {
  constexpr size_t kFewTerms = 8;
  constexpr int64_t kWidestRatio = 1 << 16;
  if (e.kind() != Kind::Sum || e.operands().size() <= kFewTerms) return false;
  if (e.operands().size() > kMaxTerms) return true;
  const auto coefficients = std::span(e.term()->coefficients).first(e.operands().size());
  const auto [low, high] = std::ranges::minmax(coefficients);
  const int64_t least =
      std::abs(std::ranges::min(coefficients, {}, [](int64_t c) { return std::abs(c); }));
  return low < 0 && high > 0 && std::max(-low, high) / least >= kWidestRatio;
}

Polynomial as_operand(Expr e) {
  return is_unwieldy(e) ? Polynomial{.terms = {{e, 1}}} : Polynomial::of(e);
}

std::vector<Expr> factors_of(Expr monomial) {
  if (monomial.is_constant()) return {};
  if (monomial.kind() != Kind::Product) return {monomial};
  return {monomial.operands().begin(), monomial.operands().end()};
}

Expr monomial_of(std::vector<Expr> factors) {
  if (factors.size() <= 1) return factors.empty() ? Expr(1) : factors[0];
  if (factors.size() > kMaxDegree) throw Unrepresentable("a size expression has too many factors");
  std::ranges::sort(factors, precedes);
  return Scope::intern(Kind::Product, Type::Int, std::move(factors));
}

/// The terms, with the constant as a multiple of the monomial 1.
std::vector<std::pair<Expr, int64_t>> all_terms(Expr e) {
  Polynomial sum = as_operand(e);
  if (sum.constant != 0) sum.terms.emplace_back(1, sum.constant);
  return std::move(sum.terms);
}

Expr collect(std::vector<std::pair<Expr, int64_t>> terms) {
  std::ranges::sort(terms, precedes, &std::pair<Expr, int64_t>::first);
  Polynomial sum;
  for (const auto& [monomial, coefficient] : terms) {
    if (monomial.is_constant()) {
      sum.constant = checked(Kind::Sum, coefficient, 1, sum.constant);
    } else if (!sum.terms.empty() && sum.terms.back().first == monomial) {
      sum.terms.back().second = checked(Kind::Sum, coefficient, 1, sum.terms.back().second);
    } else {
      sum.terms.emplace_back(monomial, coefficient);
    }
  }
  std::erase_if(sum.terms, [](const auto& term) { return term.second == 0; });
  return sum.to_expr();
}

std::optional<Expr> divide_monomial(Expr monomial, Expr divisor) {
  std::vector<Expr> left = factors_of(monomial);
  for (const Expr factor : factors_of(divisor)) {
    const auto it = std::ranges::find(left, factor);
    if (it == left.end()) return std::nullopt;
    left.erase(it);
  }
  return monomial_of(std::move(left));
}

}  // namespace

Polynomial Polynomial::of(Expr e) {
  if (e.is_constant()) return {.constant = e.hint()};
  if (e.kind() != Kind::Sum) return {.terms = {{e, 1}}};
  Polynomial sum{.constant = e.term()->coefficients.back()};
  for (size_t i = 0; i < e.operands().size(); ++i) {
    sum.terms.emplace_back(e.operands()[i], e.term()->coefficients[i]);
  }
  return sum;
}

Expr Polynomial::to_expr() const {
  if (terms.empty()) return constant;
  if (terms.size() == 1 && terms[0].second == 1 && constant == 0) return terms[0].first;
  std::vector<Expr> operands;
  std::vector<int64_t> coefficients;
  for (const auto& [monomial, coefficient] : terms) {
    // Every coefficient has a negation, which the rest of the engine relies on.
    if (coefficient == Range::kLowest) throw Unrepresentable("a number does not fit 64 bits");
    operands.push_back(monomial);
    coefficients.push_back(coefficient);
  }
  coefficients.push_back(constant);
  return Scope::intern(Kind::Sum, Type::Int, std::move(operands), std::move(coefficients));
}

Polynomial Polynomial::plus(const Polynomial& other, int64_t scale) const {
  Polynomial sum{.constant = checked(Kind::Sum, other.constant, scale, constant)};
  sum.terms.reserve(terms.size() + other.terms.size());
  auto mine = terms.begin();
  for (const auto& [monomial, coefficient] : other.terms) {
    while (mine != terms.end() && precedes(mine->first, monomial)) sum.terms.push_back(*mine++);
    const int64_t before = mine != terms.end() && mine->first == monomial ? (mine++)->second : 0;
    if (const int64_t total = checked(Kind::Sum, coefficient, scale, before); total != 0)
      sum.terms.emplace_back(monomial, total);
  }
  sum.terms.insert(sum.terms.end(), mine, terms.end());
  return sum;
}

int64_t Polynomial::content() const {
  int64_t divisor = 0;
  for (const auto& term : terms) divisor = std::gcd(divisor, term.second);
  return divisor;
}

Expr add_integers(Expr a, Expr b, int64_t scale) {
  if (b == 0 || (a == 0 && scale == 1)) return b == 0 ? a : b;
  if (a.is_constant() && b.is_constant()) return checked(Kind::Sum, b.hint(), scale, a.hint());
  const Polynomial sum = as_operand(a).plus(as_operand(b), scale);
  if (is_unwieldy(a) || is_unwieldy(b)) {  // most of it may cancel, as in `end - start`
    const Polynomial open = Polynomial::of(a).plus(Polynomial::of(b), scale);
    if (open.terms.size() < sum.terms.size()) return open.to_expr();
  }
  return sum.to_expr();
}

Expr weighted_sum(std::span<const Expr> operands, std::span<const int64_t> coefficients) {
  std::vector<std::pair<Expr, int64_t>> terms = {{1, coefficients.back()}};
  for (size_t i = 0; i < operands.size(); ++i) {
    for (const auto& [monomial, coefficient] : all_terms(operands[i]))
      terms.emplace_back(monomial, checked(Kind::Product, coefficient, coefficients[i]));
  }
  return collect(std::move(terms));
}

Expr multiply_integers(Expr a, Expr b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (a.is_constant() && b.is_constant()) return checked(Kind::Product, a.hint(), b.hint());
  if (a.is_constant()) std::swap(a, b);
  if (b.is_constant()) return Polynomial().plus(as_operand(a), b.hint()).to_expr();
  const auto left = all_terms(a);
  const auto right = all_terms(b);
  if (std::min(left.size(), right.size()) > 1 && left.size() * right.size() > kMaxTerms)
    return monomial_of({a, b});
  std::vector<std::pair<Expr, int64_t>> terms;
  for (const auto& [x, p] : left) {
    for (const auto& [y, q] : right) {
      std::vector<Expr> factors = factors_of(x);
      std::ranges::copy(factors_of(y), std::back_inserter(factors));
      terms.emplace_back(monomial_of(std::move(factors)), checked(Kind::Product, p, q));
    }
  }
  return collect(std::move(terms));
}

std::optional<Expr> find_quotient(Expr e, Expr divisor) {
  const auto dividend = all_terms(e);
  for (const auto& [lead, scale] : all_terms(divisor)) {
    std::vector<std::pair<Expr, int64_t>> terms;
    for (const auto& [monomial, coefficient] : dividend) {
      const auto part = divide_monomial(monomial, lead);
      if (part && checked(Kind::Mod, coefficient, scale) == 0) {
        terms.emplace_back(*part, checked(Kind::FloorDiv, coefficient, scale));
      }
    }
    if (terms.empty()) continue;
    const Expr quotient = collect(std::move(terms));
    if (all_terms(e - quotient * divisor).size() < dividend.size()) return quotient;
  }
  return std::nullopt;
}

}  // namespace pliant::shape
