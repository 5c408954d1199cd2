// Interval analysis: the part of Scope that proves inequalities.
#include <algorithm>

#include "shape/arithmetic.h"
#include "shape/polynomial.h"
#include "shape/scope.h"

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

}  // namespace

Range Scope::range(Expr e) {
  if (e.type() != Type::Int) return {};
  if (e.is_constant()) return between(e.hint(), e.hint());
  if (const auto it = ranges_.find(e); it != ranges_.end()) return it->second;
  Range result = derive_range(e);
  if (const auto it = narrowed_.find(e); it != narrowed_.end()) {
    result = {std::max(result.low, it->second.low), std::min(result.high, it->second.high)};
  }
  return ranges_[e] = result;
}

Range Scope::derive_range(Expr e) {
  std::vector<Range> of;
  for (const Expr operand : e.operands()) of.push_back(range(operand));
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

bool Scope::proves_non_negative(Expr e, int splits) {
  if (e.is_constant()) return e.hint() >= 0;
  if (range(e).low >= 0) return true;
  if (splits == 0 || e.hint() < 0) return false;
  for (const auto& [atom, coefficient] : Polynomial::of(e).terms) {
    const Kind kind = atom.kind();
    const auto holds_with = [&, atom = atom, coefficient = coefficient](Expr value) {
      try {
        return proves_non_negative(e + (value - atom) * coefficient, splits - 1);
      } catch (const Unrepresentable&) {
        return false;
      }
    };
    const auto cases = atom.operands().last(std::min<size_t>(2, atom.operands().size()));
    if (kind == (coefficient > 0 ? Kind::Max : Kind::Min)) {  // either case bounds the atom
      if (std::ranges::any_of(cases, holds_with)) return true;
    } else if (kind == Kind::Min || kind == Kind::Max || kind == Kind::Select) {
      return std::ranges::all_of(cases, holds_with);
    } else if (kind == Kind::FloorDiv && cases[1].is_constant() && cases[1].hint() > 0) {
      // a - (n - 1) <= n * (a // n) <= a, and `e` is whole, so `n * e > -n` is enough.
      try {
        const Expr n = cases[1];
        const Expr bound = coefficient > 0 ? cases[0] - n + 1 : cases[0];
        const Expr scaled = (e - atom * coefficient) * n + bound * coefficient;
        if (proves_non_negative(scaled + n - 1, splits - 1)) return true;
      } catch (const Unrepresentable&) {
        continue;
      }
    }
  }
  return false;
}

}  // namespace pliant::shape
