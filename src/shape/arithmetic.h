// What each kind of expression means on plain values. Constant folding, hints and run-time
// evaluation all come here, so they cannot disagree. Floats travel as their bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "shape/expr.h"

namespace pliant::shape {

/// Computes one step. `Sum` stands for `a * b + c`. Returns false if the result does not fit.
template <class Int>
[[gnu::always_inline]] inline bool compute(Kind kind, Int a, Int b, Int c, Int& out) {
  const auto x = std::bit_cast<double>(static_cast<int64_t>(a));
  const auto y = std::bit_cast<double>(static_cast<int64_t>(b));
  const auto integer = [&](Int value) {
    out = value;
    return true;
  };
  const auto truth = [&](bool value) { return integer(value ? 1 : 0); };
  const auto real = [&](double value) { return integer(std::bit_cast<int64_t>(value)); };
  const auto whole = [&](double value) {
    return value >= -0x1p63 && value < 0x1p63 && integer(static_cast<int64_t>(value));
  };
  switch (kind) {
    case Kind::Sum: return !__builtin_mul_overflow(a, b, &a) && !__builtin_add_overflow(a, c, &out);
    case Kind::Product: return !__builtin_mul_overflow(a, b, &out);
    case Kind::FloorDiv:
      if (b == 0) return integer(0);
      if (b == -1) return !__builtin_sub_overflow(Int{0}, a, &out);
      return integer(a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0));
    case Kind::Mod:
      if (b == 0) return integer(a);
      if (b == -1) return integer(0);
      return integer(a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0));
    case Kind::Min: return integer(std::min(a, b));
    case Kind::Max: return integer(std::max(a, b));
    case Kind::Broadcast: return integer(a == 1 ? b : (b == 1 ? a : std::max(a, b)));
    case Kind::Select: return integer(a != 0 ? b : c);
    case Kind::IsZero:
    case Kind::Not: return truth(a == 0);
    case Kind::NonNegative: return truth(a >= 0);
    case Kind::And: return integer(a & b);
    case Kind::Or: return integer(a | b);
    case Kind::FloatEqual: return truth(x == y);
    case Kind::FloatLess: return truth(x < y);
    case Kind::FloatLessEqual: return truth(x <= y);
    case Kind::ToFloat: return real(static_cast<double>(a));
    case Kind::FloatAdd: return real(x + y);
    case Kind::FloatSub: return real(x - y);
    case Kind::FloatMul: return real(x * y);
    case Kind::FloatDiv: return real(x / y);
    case Kind::FloatPow: return real(std::pow(x, y));
    case Kind::FloatNeg: return real(-x);
    case Kind::FloatAbs: return real(std::fabs(x));
    case Kind::FloatSqrt: return real(std::sqrt(x));
    case Kind::FloatLog: return real(std::log(x));
    case Kind::FloatExp: return real(std::exp(x));
    case Kind::FloatSin: return real(std::sin(x));
    case Kind::FloatCos: return real(std::cos(x));
    case Kind::Floor: return whole(std::floor(x));
    case Kind::Ceil: return whole(std::ceil(x));
    case Kind::Trunc: return whole(std::trunc(x));
    case Kind::Round: return whole(std::nearbyint(x));
    case Kind::Constant:
    case Kind::Symbol: break;
  }
  return false;
}

/// As `compute`, but throws Unrepresentable.
inline int64_t checked(Kind kind, int64_t a, int64_t b = 0, int64_t c = 0) {
  int64_t out = 0;
  if (!compute(kind, a, b, c, out)) throw Unrepresentable("a number does not fit 64 bits");
  return out;
}

/// Whether a term of this kind folds any number of operands, two at a time.
constexpr bool is_variadic(Kind kind) {
  return kind == Kind::Product || kind == Kind::Broadcast || kind == Kind::And || kind == Kind::Or;
}

}  // namespace pliant::shape
