#include "shape/expr.h"

#include <algorithm>
#include <unordered_set>

#include "shape/arithmetic.h"
#include "shape/polynomial.h"
#include "shape/rules.h"
#include "shape/scope.h"
#include "shape/walk.h"

namespace pliant::shape {
namespace {

bool either_float(Expr a, Expr b) { return a.type() == Type::Float || b.type() == Type::Float; }

Expr integer_op(Kind kind, Pattern::Op op, Expr a, Expr b) {
  if (a.is_constant() && b.is_constant()) return checked(kind, a.hint(), b.hint());
  if (const auto simpler = rewrite(op, a, b)) return *simpler;
  if ((kind == Kind::Min || kind == Kind::Max) && precedes(b, a)) std::swap(a, b);
  return Scope::intern(kind, Type::Int, {a, b});
}

/// The operands of an associative, commutative and idempotent operation, each once and in order.
std::vector<Expr> flatten(Kind kind, Expr a, Expr b) {
  std::vector<Expr> operands;
  for (const Expr e : {a, b}) {
    if (e.kind() == kind) {
      std::ranges::copy(e.operands(), std::back_inserter(operands));
    } else {
      operands.push_back(e);
    }
  }
  std::ranges::sort(operands, precedes);
  operands.erase(std::ranges::unique(operands).begin(), operands.end());
  return operands;
}

Expr condition(Kind kind, std::vector<Expr> operands) {
  const Expr e = Scope::intern(kind, Type::Bool, std::move(operands));
  const Truth known = e.is_constant() ? Truth::Unknown : e.term()->scope->recall(e);
  return known == Truth::Unknown ? e : Expr::boolean(known == Truth::Yes);
}

Expr connective(Kind kind, Expr a, Expr b) {
  const Expr absorbing = Expr::boolean(kind == Kind::Or);
  if (a.is_constant() || b.is_constant()) {
    if (a == absorbing || b == absorbing) return absorbing;
    return a.is_constant() ? b : a;
  }
  if (a == b) return a;
  return condition(kind, flatten(kind, a, b));
}

// A negation moves inwards through so many levels of `and` and `or`, or else stays outside.
constexpr int kMaxNegatedLevels = 4;

bool nests_within(Expr e, int levels) {
  if (e.kind() != Kind::And && e.kind() != Kind::Or) return true;
  return levels > 0 &&
         std::ranges::all_of(e.operands(), [&](Expr x) { return nests_within(x, levels - 1); });
}

/// Divides through by the common factor, rounding the constant down.
Expr primitive(Polynomial sum, int64_t divisor) {
  for (auto& term : sum.terms) term.second /= divisor;
  sum.constant = checked(Kind::FloorDiv, sum.constant, divisor);
  return sum.to_expr();
}

Expr non_negative(Expr e) {
  if (e.is_constant()) return Expr::boolean(e.hint() >= 0);
  const Polynomial sum = Polynomial::of(e);
  e = primitive(sum, sum.content());
  Scope& scope = *e.term()->scope;
  if (scope.proves_non_negative(e)) return Expr::boolean(true);
  if (scope.proves_non_negative(-1 - e)) return Expr::boolean(false);
  return condition(Kind::NonNegative, {e});
}

Expr is_zero(Expr e) {
  if (e.is_constant()) return Expr::boolean(e.hint() == 0);
  const Polynomial sum = Polynomial::of(e);
  const int64_t content = sum.content();
  if (checked(Kind::Mod, sum.constant, content) != 0) return Expr::boolean(false);
  e = primitive(sum, sum.terms[0].second < 0 ? -content : content);
  if (e.kind() == Kind::Product) {
    Expr any = Expr::boolean(false);
    for (const Expr factor : e.operands()) any = any || is_zero(factor);
    return any;
  }
  const Range range = e.term()->scope->range(e);
  if (range.low > 0 || range.high < 0) return Expr::boolean(false);
  if (range.low == 0 && range.high == 0) return Expr::boolean(true);
  return condition(Kind::IsZero, {e});
}

}  // namespace

Expr::Expr(const Term& term) : term_(&term), type_(term.type) {}

Expr Expr::constant(Type type, int64_t bits) {
  Expr e(bits);
  e.type_ = type;
  return e;
}

Kind Expr::kind() const { return term_ != nullptr ? term_->kind : Kind::Constant; }
int64_t Expr::hint() const { return term_ != nullptr ? term_->hint : bits_; }

std::span<const Expr> Expr::operands() const {
  return term_ != nullptr ? std::span<const Expr>(term_->operands) : std::span<const Expr>();
}

uint64_t Expr::hash() const {
  return term_ != nullptr ? term_->hash
                          : static_cast<uint64_t>(bits_) * 3 + static_cast<int>(type_);
}

bool precedes(Expr a, Expr b) {
  if (a.is_constant() != b.is_constant()) return b.is_constant();
  if (a.hash() != b.hash()) return a.hash() < b.hash();
  return std::less<>()(a.term(), b.term());
}

Expr operator+(Expr a, Expr b) {
  return either_float(a, b) ? float_op(Kind::FloatAdd, {a, b}) : add_integers(a, b);
}

Expr operator-(Expr a, Expr b) {
  if (either_float(a, b)) return float_op(Kind::FloatSub, {a, b});
  return a == b ? Expr(0) : add_integers(a, b, -1);
}

Expr operator*(Expr a, Expr b) {
  return either_float(a, b) ? float_op(Kind::FloatMul, {a, b}) : multiply_integers(a, b);
}

Expr operator-(Expr a) {
  return a.type() == Type::Float ? float_op(Kind::FloatNeg, {a}) : multiply_integers(a, -1);
}

Expr floordiv(Expr a, Expr b) { return integer_op(Kind::FloorDiv, Pattern::Op::FloorDiv, a, b); }
Expr mod(Expr a, Expr b) { return integer_op(Kind::Mod, Pattern::Op::Mod, a, b); }

// On floats these keep the first operand unless the second is beyond it, as Python's do.
Expr min(Expr a, Expr b) {
  if (either_float(a, b)) return select(lt(b, a), to_float(b), to_float(a));
  return integer_op(Kind::Min, Pattern::Op::Min, a, b);
}

Expr max(Expr a, Expr b) {
  if (either_float(a, b)) return select(gt(b, a), to_float(b), to_float(a));
  return integer_op(Kind::Max, Pattern::Op::Max, a, b);
}

Expr abs(Expr a) { return a.type() == Type::Float ? float_op(Kind::FloatAbs, {a}) : max(a, -a); }

Expr broadcast(Expr a, Expr b) {
  if (a == 1 || a == b) return b;
  if (b == 1) return a;
  // A sum of n tensors has n of these. Wide ones nest, so that their total size is not quadratic.
  constexpr size_t kMostOperands = 16;
  std::vector<Expr> operands = flatten(Kind::Broadcast, a, b);
  if (operands.size() > kMostOperands)
    operands = precedes(a, b) ? std::vector{a, b} : std::vector{b, a};
  return Scope::intern(Kind::Broadcast, Type::Int, std::move(operands));
}

Expr select(Expr condition, Expr yes, Expr no) {
  if (condition.is_constant() || yes == no) return condition.is_true() ? yes : no;
  if (yes.type() == Type::Bool) return (condition && yes) || (!condition && no);
  if (condition.kind() == Kind::Not) return select(condition.operands()[0], no, yes);
  return Scope::intern(Kind::Select, yes.type(), {condition, yes, no});
}

Expr product(std::span<const Expr> factors) {
  Expr result = 1;
  for (const Expr factor : factors) result = result * factor;
  return result;
}

Expr to_float(Expr a) {
  return a.type() == Type::Float ? a : Scope::intern(Kind::ToFloat, Type::Float, {a});
}

Expr float_op(Kind kind, std::vector<Expr> operands) {
  for (Expr& operand : operands) operand = to_float(operand);
  if (kind <= Kind::FloatLessEqual) return condition(kind, std::move(operands));
  return Scope::intern(kind, kind >= Kind::Floor ? Type::Int : Type::Float, std::move(operands));
}

Expr eq(Expr a, Expr b) {
  if (a.type() == Type::Bool) return select(a, b, !b);
  if (either_float(a, b)) return float_op(Kind::FloatEqual, {a, b});
  return a.is_constant() && b.is_constant() ? Expr::boolean(a == b) : is_zero(a - b);
}

Expr lt(Expr a, Expr b) {
  return either_float(a, b) ? float_op(Kind::FloatLess, {a, b}) : !le(b, a);
}

Expr le(Expr a, Expr b) {
  // Torch compares sizes with this, which stands for "to the end". A difference would overflow.
  if (a.type() == Type::Int && b == Range::kHighest) return Expr::boolean(true);

  if (either_float(a, b)) return float_op(Kind::FloatLessEqual, {a, b});
  if (a.is_constant() && b.is_constant()) return Expr::boolean(a.hint() <= b.hint());
  return non_negative(b - a);
}

Expr operator!(Expr a) {
  switch (a.kind()) {
    case Kind::Constant: return Expr::boolean(!a.is_true());
    case Kind::Not: return a.operands()[0];
    case Kind::NonNegative: return non_negative(-1 - a.operands()[0]);
    case Kind::And:
    case Kind::Or: {
      if (!nests_within(a, kMaxNegatedLevels)) break;
      const Kind dual = a.kind() == Kind::And ? Kind::Or : Kind::And;
      Expr result = Expr::boolean(dual == Kind::And);
      for (const Expr operand : a.operands()) result = connective(dual, result, !operand);
      return result;
    }
    default: break;
  }
  return Scope::intern(Kind::Not, Type::Bool, {a});
}

Expr operator&&(Expr a, Expr b) { return connective(Kind::And, a, b); }
Expr operator||(Expr a, Expr b) { return connective(Kind::Or, a, b); }

Expr rebuild(Expr like, std::span<const Expr> operands) {
  const auto fold = [&](Expr (*combine)(Expr, Expr)) {
    Expr result = operands[0];
    for (const Expr operand : operands.subspan(1)) result = combine(result, operand);
    return result;
  };
  switch (like.kind()) {
    case Kind::Constant:
    case Kind::Symbol: return like;
    case Kind::Sum: return weighted_sum(operands, like.term()->coefficients);
    case Kind::Product: return product(operands);
    case Kind::FloorDiv: return fold(floordiv);
    case Kind::Mod: return fold(mod);
    case Kind::Min: return fold(min);
    case Kind::Max: return fold(max);
    case Kind::Broadcast:
      return std::ranges::equal(operands, like.operands()) ? like : fold(broadcast);
    case Kind::Select: return select(operands[0], operands[1], operands[2]);
    case Kind::IsZero: return is_zero(operands[0]);
    case Kind::NonNegative: return non_negative(operands[0]);
    case Kind::Not: return !operands[0];
    case Kind::And: return fold(operator&&);
    case Kind::Or: return fold(operator||);
    case Kind::ToFloat: return to_float(operands[0]);
    default: return float_op(like.kind(), {operands.begin(), operands.end()});
  }
}

void for_each_symbol(Expr e, const std::function<void(Expr)>& visit) {
  std::unordered_set<Expr> seen;
  const auto is_done = [&](Expr x) { return x.is_constant() || seen.contains(x); };
  walk(e, is_done, [&](Expr term) {
    seen.insert(term);
    if (term.kind() == Kind::Symbol) visit(term);
  });
}

}  // namespace pliant::shape
