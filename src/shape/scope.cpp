#include "shape/scope.h"

#include <algorithm>

#include "shape/arithmetic.h"
#include "shape/polynomial.h"

namespace pliant::shape {
namespace {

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

bool is_polynomial(Expr e) { return e.kind() == Kind::Sum || e.kind() == Kind::Product; }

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
                                        .is_computed = std::holds_alternative<Computed>(origin),
                                        .newest_symbol = static_cast<int>(symbols_.size()),
                                        .hint = hint,
                                        .hash = hash_of(origin),
                                        .scope = this}));
  symbols_.push_back({e, origin, std::move(name), range});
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
      term.is_computed |= inner->is_computed;
      term.depth = std::max(term.depth, inner->depth + 1);
      term.newest_symbol = std::max(term.newest_symbol, inner->newest_symbol);
    }
  }
  for (const int64_t coefficient : term.coefficients) term.hash = mix(term.hash, coefficient);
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

std::optional<Expr> Scope::recall_simplified(Expr e) const {
  if (e.is_constant()) return e;
  const auto it = simplified_.find(e);
  return it != simplified_.end() ? std::optional(it->second) : std::nullopt;
}

/// `e` over its simplified operands, which must be known.
Expr Scope::simplify_step(Expr e) {
  std::vector<Expr> operands;
  for (const Expr operand : e.operands()) {
    operands.push_back(*recall_simplified(operand));
    note_use(operand, e);
  }
  // What is learnt changes a polynomial only through its atoms.
  return is_polynomial(e) && std::ranges::equal(operands, e.operands()) ? e : rebuild(e, operands);
}

Expr Scope::simplify(Expr e) {
  if (!e.is_constant() && e.term()->scope != this)
    throw std::logic_error("a size belongs to another capture");
  if (const auto known = recall_simplified(e)) return *known;

  // A term waits for its operands, and then for the term that it turns into.
  struct Task {
    Expr term;
    std::optional<Expr> becomes;
  };
  std::vector<Task> tasks;
  const auto needs = [&](Expr term) {
    if (recall_simplified(term)) return false;
    const auto it = replaced_.find(term);
    tasks.push_back({term, it != replaced_.end() ? std::optional(it->second) : std::nullopt});
    return true;
  };
  for (needs(e); !tasks.empty();) {
    auto [term, becomes] = tasks.back();
    if (!becomes && !recall_simplified(term)) {
      if (std::ranges::count_if(term.operands(), needs) > 0) continue;
      becomes = tasks.back().becomes = simplify_step(term);
    }
    if (becomes == term) {
      simplified_[term] = term;
    } else if (becomes) {
      if (needs(*becomes)) continue;
      simplified_[term] = *recall_simplified(*becomes);
      note_use(*becomes, term);
    }
    tasks.pop_back();
  }
  return simplified_.at(e);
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
  forget_uses(atom);
}

void Scope::replace(Expr from, Expr to) {
  replaced_[from] = to;
  forget_uses(from);
}

void Scope::note_use(Expr used, Expr user) {
  if (!used.is_constant()) users_[used.term()].push_back(user.term());
}

void Scope::forget_uses(Expr subject) {
  // Rules build conditions and polynomials of their own, out of the atoms of what they rewrite. So
  // whatever could have met the subject contains all of its atoms, and the newest has fewest users.
  while (subject.kind() != Kind::Symbol &&
         (subject.type() == Type::Bool || is_polynomial(subject))) {
    subject = std::ranges::max(subject.operands(), {}, [](Expr e) {
      return e.is_constant() ? std::pair(-1, 0)
                             : std::pair(e.term()->newest_symbol, e.term()->depth);
    });
  }
  for (std::vector<const Term*> stale = {subject.term()}; !stale.empty();) {
    const Expr e(*stale.back());
    stale.pop_back();
    ranges_.erase(e);
    simplified_.erase(e);
    if (const auto users = users_.extract(e.term()))
      std::ranges::copy(users.mapped(), std::back_inserter(stale));
  }
}

bool is_known_on_entry(Expr e) { return e.is_constant() || !e.term()->is_computed; }

}  // namespace pliant::shape
