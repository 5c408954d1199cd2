#include "shape/scope.h"

#include <algorithm>

#include "shape/arithmetic.h"
#include "shape/polynomial.h"

namespace pliant::shape {
namespace {

constexpr int kMaxDepth = 200;  // bounds every recursion over an expression

uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t x = (seed ^ value) * 0x9e3779b97f4a7c15ULL + 0x632be59bd9b4e019ULL;
  return x ^ (x >> 29);
}

uint64_t hash_of(const Origin& origin) {
  const auto place = [](int owner, Field field, int dim) {
    return mix(mix(mix(0, owner), static_cast<uint64_t>(field)), dim);
  };
  if (const auto* input = std::get_if<InputField>(&origin)) {
    return mix(1, place(input->tensor, input->field, input->dim));
  }
  if (const auto* computed = std::get_if<Computed>(&origin)) {
    return mix(2, place(computed->producer, computed->field, computed->dim));
  }
  return mix(3, std::get<InputNumber>(origin).number + 4);
}

int64_t evaluate(const Term& term) {
  const auto hint = [&](size_t i) {
    return i < term.operands.size() ? term.operands[i].hint() : 0;
  };
  if (term.kind == Kind::Sum) {
    int64_t total = term.coefficients.back();
    for (size_t i = 0; i < term.operands.size(); ++i) {
      total = checked(Kind::Sum, hint(i), term.coefficients[i], total);
    }
    return total;
  }
  if (!is_variadic(term.kind)) return checked(term.kind, hint(0), hint(1), hint(2));
  int64_t total = hint(0);
  for (size_t i = 1; i < term.operands.size(); ++i) total = checked(term.kind, total, hint(i));
  return total;
}

}  // namespace

Expr Scope::declare(const Origin& origin, std::string name, Type type, int64_t hint, Range range) {
  const Expr e(terms_.emplace_back(Term{.type = type,
                                        .newest_symbol = static_cast<int>(symbols_.size()),
                                        .hint = hint,
                                        .hash = hash_of(origin),
                                        .scope = this}));
  symbols_.push_back({e, origin, std::move(name)});
  narrowed_[e] = range;
  return e;
}

Expr Scope::intern(Kind kind, Type type, std::vector<Expr> operands,
                   std::vector<int64_t> coefficients) {
  Term term{.kind = kind,
            .type = type,
            .operands = std::move(operands),
            .coefficients = std::move(coefficients),
            .hash = static_cast<uint64_t>(kind)};
  for (const Expr operand : term.operands) {
    term.hash = mix(term.hash, operand.hash());
    if (const Term* inner = operand.term()) {
      if (term.scope != nullptr && term.scope != inner->scope) {
        throw std::logic_error("sizes from two captures were combined");
      }
      term.scope = inner->scope;
      term.depth = std::max(term.depth, inner->depth + 1);
      term.newest_symbol = std::max(term.newest_symbol, inner->newest_symbol);
    }
  }
  for (const int64_t coefficient : term.coefficients) term.hash = mix(term.hash, coefficient);
  if (term.depth > kMaxDepth) throw Unrepresentable("a size expression is nested too deeply");
  term.hint = evaluate(term);
  if (term.scope == nullptr) return Expr::constant(type, term.hint);

  Scope& scope = *term.scope;
  for (auto [it, end] = scope.by_hash_.equal_range(term.hash); it != end; ++it) {
    const Term& known = *it->second;
    if (known.kind == kind && known.operands == term.operands &&
        known.coefficients == term.coefficients) {
      return Expr(known);
    }
  }
  const Term& added = scope.terms_.emplace_back(std::move(term));
  scope.by_hash_.emplace(added.hash, &added);
  return Expr(added);
}

Expr Scope::simplify(Expr e) {
  if (e.is_constant()) return e;
  if (e.term()->scope != this) throw std::logic_error("a size belongs to another capture");
  if (const auto it = simplified_.find(e); it != simplified_.end()) return it->second;
  Expr result = e;
  if (!replaced_.contains(e) && e.kind() != Kind::Symbol) {
    std::vector<Expr> operands;
    for (const Expr operand : e.operands()) operands.push_back(simplify(operand));
    // What is learnt changes a polynomial only through its atoms.
    const bool is_polynomial = e.kind() == Kind::Sum || e.kind() == Kind::Product;
    if (!is_polynomial || !std::ranges::equal(operands, e.operands()))
      result = rebuild(e, operands);
  }
  if (const auto it = replaced_.find(result); it != replaced_.end()) result = simplify(it->second);
  return simplified_[e] = result;
}

Truth Scope::decide(Expr condition) {
  const Expr simple = simplify(condition);
  if (!simple.is_constant()) return Truth::Unknown;
  return simple.is_true() ? Truth::Yes : Truth::No;
}

Truth Scope::recall(Expr condition) const {
  const auto it = replaced_.find(condition);
  if (it == replaced_.end()) return Truth::Unknown;
  return it->second.is_true() ? Truth::Yes : Truth::No;
}

void Scope::assume(Expr condition) {
  condition = simplify(condition);
  if (condition.is_constant()) return;
  const Expr first = condition.operands().empty() ? Expr() : condition.operands()[0];
  switch (condition.kind()) {
    case Kind::And:
      for (const Expr part : condition.operands()) assume(part);
      return;
    case Kind::Not:
      replace(first, Expr::boolean(false));
      if (first.kind() == Kind::IsZero && range(first.operands()[0]).low == 0) {
        assume_non_negative(first.operands()[0] - 1);
      }
      return;
    case Kind::IsZero: assume_zero(first); break;
    case Kind::NonNegative: assume_non_negative(first); break;
    default: break;
  }
  replace(condition, Expr::boolean(true));
}

void Scope::assume_zero(Expr e) {
  const Polynomial sum = Polynomial::of(e);
  // Solve for an atom that is newer than all the rest, so that replacements cannot form a cycle.
  for (const auto& [atom, coefficient] : sum.terms) {
    if (atom.kind() == Kind::Product || (coefficient != 1 && coefficient != -1)) continue;
    const Expr value = atom - e * coefficient;
    if (!value.is_constant() && (value.term()->newest_symbol >= atom.term()->newest_symbol ||
                                 (is_known_on_entry(atom) && !is_known_on_entry(value)))) {
      continue;
    }
    if (value.kind() == Kind::Symbol) narrow(value, range(atom));
    replace(atom, value);
    return;
  }
}

void Scope::assume_non_negative(Expr e) {
  const Polynomial sum = Polynomial::of(e);
  if (sum.terms.size() != 1 || sum.constant == Range::kLowest) return;
  const auto [atom, coefficient] = sum.terms[0];
  if (coefficient == 1) narrow(atom, {.low = -sum.constant});
  if (coefficient == -1) narrow(atom, {.high = sum.constant});
}

void Scope::narrow(Expr atom, Range range) {
  Range& known = narrowed_[atom];
  known = {std::max(known.low, range.low), std::min(known.high, range.high)};
  ranges_.clear();
  simplified_.clear();
}

void Scope::replace(Expr from, Expr to) {
  replaced_[from] = to;
  simplified_.clear();
}

bool is_known_on_entry(Expr e) {
  bool known = true;
  for_each_symbol(e, [&](Expr symbol) {
    known = known && !std::holds_alternative<Computed>(symbol.term()->scope->symbol(symbol).origin);
  });
  return known;
}

}  // namespace pliant::shape
