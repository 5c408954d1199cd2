// Interval analysis: the part of Scope that proves inequalities.
#include <algorithm>

#include "shape/arithmetic.h"
#include "shape/polynomial.h"
#include "shape/scope.h"
#include "shape/walk.h"

namespace pliant::shape {
namespace {

using Wide = __int128;
constexpr Wide kInfinity = Wide{1} << 100;

Wide widen(int64_t bound) {
  if (bound == Range::kLowest) return -kInfinity;
  return bound == Range::kHighest ? kInfinity : bound;
}

/// Rounds outwards: a bound that does not fit becomes "unbounded" or the nearest one that does.
Range between(Wide low, Wide high) {
  return {static_cast<int64_t>(std::clamp<Wide>(low, Range::kLowest, Range::kHighest - 1)),
          static_cast<int64_t>(std::clamp<Wide>(high, Range::kLowest + 1, Range::kHighest))};
}

Wide times(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  if (widen(a) != a || widen(b) != b) return (a < 0) == (b < 0) ? kInfinity : -kInfinity;
  return Wide{a} * b;
}

Range operator*(Range a, Range b) {
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return between(low, high);
}

Range operator+(Range a, Range b) {
  return between(widen(a.low) + widen(b.low), widen(a.high) + widen(b.high));
}

Range hull(Range a, Range b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Range quotient(Range a, Range b) {
  if (b.low < 0) return {};
  if (b.low != b.high || b.low == 0) return hull(a, {0, 0});
  const auto divide = [&](int64_t x) {
    return widen(x) != x ? x : checked(Kind::FloorDiv, x, b.low);
  };
  return {divide(a.low), divide(a.high)};
}

Range remainder(Range a, Range b) {
  if (b.low > 0) return {0, b.high == Range::kHighest ? b.high : b.high - 1};
  return a.low >= 0 && b.low == 0 ? Range{0, a.high} : Range{};
}

/// A search for a proof that a sum is not negative, which puts bounds in the place of its atoms.
class Prover {
 public:
  explicit Prover(Scope& scope) : scope_(scope) {}

  bool proves(const Polynomial& sum, int splits = 3) {
    Range range = scope_.range(sum.constant);
    long double now = sum.constant;
    for (const auto& [atom, coefficient] : sum.terms) {
      range = range + scope_.range(atom) * scope_.range(coefficient);
      now += static_cast<long double>(atom.hint()) * coefficient;
    }
    if (range.low >= 0) return true;
    if (splits == 0 || now < 0) return false;
    for (const auto& [atom, coefficient] : sum.terms) {
      // Tries `scale * sum + slack`, with `bound` in the place of `scale * atom`.
      const auto holds_with = [&](const Polynomial& bound, int64_t scale, int64_t slack) {
        effort_left_ -= std::ssize(sum.terms) + std::ssize(bound.terms);
        if (effort_left_ < 0) return false;
        try {
          const Polynomial rest = sum.plus({.terms = {{atom, 1}}}, -coefficient);
          return proves(Polynomial{.constant = slack}.plus(rest, scale).plus(bound, coefficient),
                        splits - 1);
        } catch (const Unrepresentable&) {
          return false;
        }
      };
      const auto holds_in = [&](Expr value) { return holds_with(Polynomial::of(value), 1, 0); };
      const Kind kind = atom.kind();
      const auto cases = atom.operands().last(std::min<size_t>(2, atom.operands().size()));
      if (kind == (coefficient > 0 ? Kind::Max : Kind::Min)) {  // either case bounds the atom
        if (std::ranges::any_of(cases, holds_in)) return true;
      } else if (kind == Kind::Min || kind == Kind::Max || kind == Kind::Select) {
        return std::ranges::all_of(cases, holds_in);
      } else if (kind == Kind::FloorDiv && cases[1].is_constant() && cases[1].hint() > 0) {
        // a - (n - 1) <= n * (a // n) <= a, and the sum is whole, so `n * sum > -n` is enough.
        const int64_t n = cases[1].hint();
        int64_t slack = n - 1;
        if (coefficient > 0 && !compute(Kind::Product, n - 1, 1 - coefficient, {}, slack)) continue;
        if (holds_with(Polynomial::of(cases[0]), n, slack)) return true;
      }
      if (effort_left_ < 0) break;
    }
    return false;
  }

 private:
  Scope& scope_;
  ptrdiff_t effort_left_ = 1024;  // in terms handled: the cases multiply with each split
};

}  // namespace

Range Scope::range(Expr e) {
  if (e.type() != Type::Int) return {};
  if (e.is_constant()) return between(e.hint(), e.hint());
  if (const auto it = ranges_.find(e); it != ranges_.end()) return it->second;
  const auto is_done = [&](Expr x) {
    return x.type() != Type::Int || x.is_constant() || ranges_.contains(x);
  };
  walk(e, is_done, [&](Expr term) {
    Range result = derive_range(term);
    if (const auto it = narrowed_.find(term); it != narrowed_.end())
      result = {std::max(result.low, it->second.low), std::min(result.high, it->second.high)};
    ranges_[term] = result;
  });
  return ranges_.at(e);
}

/// From the ranges of the operands, which must be known.
Range Scope::derive_range(Expr e) {
  std::vector<Range> of;
  for (const Expr operand : e.operands()) {
    of.push_back(range(operand));
    note_use(operand, e);
  }
  switch (e.kind()) {
    case Kind::Sum: {
      Range total = range(e.term()->coefficients.back());
      for (size_t i = 0; i < of.size(); ++i)
        total = total + of[i] * range(e.term()->coefficients[i]);
      return total;
    }
    case Kind::Product:
      for (size_t i = 1; i < of.size(); ++i) of[0] = of[0] * of[i];
      return of[0];
    case Kind::Broadcast:
      for (size_t i = 1; i < of.size(); ++i) of[0] = hull(of[0], of[i]);
      return of[0];
    case Kind::FloorDiv: return quotient(of[0], of[1]);
    case Kind::Mod: return remainder(of[0], of[1]);
    case Kind::Min: return {std::min(of[0].low, of[1].low), std::min(of[0].high, of[1].high)};
    case Kind::Max: return {std::max(of[0].low, of[1].low), std::max(of[0].high, of[1].high)};
    case Kind::Select: return hull(of[1], of[2]);
    default: return {};
  }
}

bool Scope::proves_non_negative(Expr e) {
  if (e.is_constant()) return e.hint() >= 0;
  return range(e).low >= 0 || Prover(*this).proves(Polynomial::of(e));
}

}  // namespace pliant::shape
