#include "shape/polynomial.h"

#include <algorithm>
#include <numeric>

#include "shape/arithmetic.h"
#include "shape/scope.h"

namespace pliant::shape {
namespace {

// Multiplying out is exponential, so a product past these limits is given up.
constexpr size_t kMaxTerms = 1024;
constexpr size_t kMaxDegree = 64;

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
  Polynomial sum = Polynomial::of(e);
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

int64_t Polynomial::content() const {
  int64_t divisor = 0;
  for (const auto& term : terms) divisor = std::gcd(divisor, term.second);
  return divisor;
}

Expr add_integers(Expr a, Expr b) {
  if (a == 0 || b == 0) return a == 0 ? b : a;
  if (a.is_constant() && b.is_constant()) return checked(Kind::Sum, a.hint(), 1, b.hint());
  auto terms = all_terms(a);
  std::ranges::copy(all_terms(b), std::back_inserter(terms));
  return collect(std::move(terms));
}

Expr multiply_integers(Expr a, Expr b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  if (a.is_constant() && b.is_constant()) return checked(Kind::Product, a.hint(), b.hint());
  const auto left = all_terms(a);
  const auto right = all_terms(b);
  if (left.size() * right.size() > kMaxTerms) {
    throw Unrepresentable("a size expression has too many terms");
  }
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
    const Expr quotient = collect(std::move(terms));
    if (all_terms(e - quotient * divisor).size() < dividend.size()) return quotient;
  }
  return std::nullopt;
}

}  // namespace pliant::shape
