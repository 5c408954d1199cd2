#include "ir/intervals.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <stdexcept>

namespace pliant::ir {
namespace {

using Code = IntervalStep::Code;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Interval kUnknown = {NAN, NAN};
constexpr size_t kFields = 5;

bool is_unknown(Interval x) { return std::isnan(x.low) || std::isnan(x.high); }
bool has_zero(Interval x) { return x.low <= 0 && x.high >= 0; }
double size_of(Interval x) { return std::max(-x.low, x.high); }
bool is_finite(Interval x) { return size_of(x) < kInfinity; }
Interval negated(Interval x) { return {-x.high, -x.low}; }
Interval absolute(Interval x) { return {std::max({x.low, -x.high, 0.0}), size_of(x)}; }

Interval add(Interval a, Interval b) {
  const bool cancels = std::isnan(a.low + b.high) || std::isnan(a.high + b.low);
  return cancels ? kUnknown : Interval{a.low + b.low, a.high + b.high};
}

Interval multiply(Interval a, Interval b) {
  if ((has_zero(a) && !is_finite(b)) || (has_zero(b) && !is_finite(a))) return kUnknown;
  const auto [low, high] =
      std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

/// Nothing if there is no rule. Neither operand is unknown.
std::optional<Interval> apply(PointOp op, Interval a, Interval b) {
  const auto rising = [a](double (*f)(double)) { return Interval{f(a.low), f(a.high)}; };
  switch (op) {
    case PointOp::Copy:
    case PointOp::Cast: return a;
    case PointOp::Select: return Interval{std::min(a.low, b.low), std::max(a.high, b.high)};
    case PointOp::Neg: return negated(a);
    case PointOp::Abs: return absolute(a);
    case PointOp::Add: return add(a, b);
    case PointOp::Sub: return add(a, negated(b));
    case PointOp::Mul: return multiply(a, b);
    case PointOp::Div: return has_zero(b) ? kUnknown : multiply(a, {1 / b.high, 1 / b.low});
    case PointOp::Min: return Interval{std::min(a.low, b.low), std::min(a.high, b.high)};
    case PointOp::Max: return Interval{std::max(a.low, b.low), std::max(a.high, b.high)};
    case PointOp::Floor:
    case PointOp::Ceil:
    case PointOp::Trunc:
    case PointOp::Round: return Interval{std::floor(a.low), std::ceil(a.high)};
    case PointOp::Sqrt: return rising(std::sqrt);
    case PointOp::Exp: return rising(std::exp);
    case PointOp::Exp2: return rising(std::exp2);
    case PointOp::Expm1: return rising(std::expm1);
    case PointOp::Log: return rising(std::log);
    case PointOp::Log1p: return rising(std::log1p);
    case PointOp::Tanh: return rising(std::tanh);
    case PointOp::Erf: return rising(std::erf);
    case PointOp::Sin:
    case PointOp::Cos: return is_finite(a) ? Interval{-1, 1} : kUnknown;
    default: return std::nullopt;
  }
}

/// Allows for rounding, underflow and overflow. The slack is more than the coarsest float needs.
Interval rounded(Interval x, DType dtype) {
  constexpr double kSlack = 1.0 / 64;
  const auto up = [dtype](double end) {
    end *= end > 0 ? 1 + kSlack : 1 - kSlack;
    if (std::abs(end) < least_normal(dtype)) return end > 0 ? least_normal(dtype) : 0;
    return end > greatest(dtype) ? kInfinity : std::max(end, -greatest(dtype));
  };
  return is_unknown(x) ? kUnknown : Interval{-up(-x.low), up(x.high)};
}

Interval combine(const IntervalStep& step, Interval a, Interval b) {
  if (is_unknown(a) || is_unknown(b)) return kUnknown;
  switch (step.code) {
    case Code::Square:
      a = absolute(a);
      return rounded({a.low * a.low, a.high * a.high}, step.dtype);
    case Code::Sum:
      // In any order, it is at most twice the exact sum. It may stall at its first term.
      a = rounded(multiply(a, {std::min(b.low, 1.0), b.high * 2}), step.dtype);
      return is_unknown(add(a, a)) ? kUnknown : a;
    case Code::Limit: {
      const double most = size_of(b);
      return {std::clamp(a.low, -most, most), std::clamp(a.high, -most, most)};
    }
    case Code::Require: return size_of(a) <= size_of(b) ? a : kUnknown;
    default: break;
  }
  const Interval exact = apply(step.op, a, b).value_or(kUnknown);
  const bool rounds = step.op != PointOp::Copy && step.op != PointOp::Select &&
                      step.op != PointOp::Min && step.op != PointOp::Max;
  return rounds ? rounded(exact, step.dtype) : exact;
}

}  // namespace

bool has_interval_rule(PointOp op) { return apply(op, {}, {}).has_value(); }

double greatest(DType dtype) {
  switch (dtype) {
    case DType::F16: return 65504;
    case DType::BF16: return 0x1.fep127;
    case DType::F32: return std::numeric_limits<float>::max();
    case DType::F64: return std::numeric_limits<double>::max();
    case DType::Bool: return 1;
    default: return std::ldexp(1, 8 * bytes(dtype) - (is_signed_integer(dtype) ? 1 : 0));
  }
}

double least_normal(DType dtype) {
  if (dtype == DType::F64) return std::numeric_limits<double>::min();
  return dtype == DType::F16 ? 0x1p-14 : std::numeric_limits<float>::min();
}

bool holds(std::span<const IntervalStep> program, std::span<const double> numbers,
           std::span<const Interval> measured) {
  const auto at = [](const auto& list, size_t i) {
    if (i >= list.size()) throw std::out_of_range("a step of intervals has no such operand");
    return list[i];
  };
  std::vector<Interval> made;
  made.reserve(program.size());
  for (const IntervalStep& step : program) {
    if (step.code == Code::Number) {
      made.push_back({at(numbers, step.a), at(numbers, step.a)});
    } else if (step.code == Code::Measured) {
      made.push_back(at(measured, step.a));
    } else if (step.code == Code::Any) {
      const double most = greatest(step.dtype);
      made.push_back({is_signed_integer(step.dtype) ? -most : 0, most});
    } else {
      made.push_back(combine(step, at(made, step.a), at(made, step.b)));
    }
    if (step.code == Code::Require && is_unknown(made.back())) return false;
  }
  return true;
}

std::vector<int64_t> encode(std::span<const IntervalStep> program) {
  std::vector<int64_t> code;
  for (const auto& [what, op, dtype, a, b] : program) {
    code.insert(code.end(), {static_cast<int64_t>(what), static_cast<int64_t>(op),
                             static_cast<int64_t>(dtype), a, b});
  }
  return code;
}

std::vector<IntervalStep> decode_intervals(std::span<const int64_t> code) {
  const auto field = [&]<class T>(size_t i, T last) {
    if (i >= code.size() || code[i] < 0 || code[i] > static_cast<int64_t>(last))
      throw std::invalid_argument("these numbers are no program of intervals");
    return static_cast<T>(code[i]);
  };
  constexpr int kLast = std::numeric_limits<int>::max();
  std::vector<IntervalStep> program;
  for (size_t i = 0; i < code.size(); i += kFields) {
    program.push_back({field(i, Code::Require), field(i + 1, PointOp::Hypot),
                       field(i + 2, DType::F64), field(i + 3, kLast), field(i + 4, kLast)});
  }
  return program;
}

}  // namespace pliant::ir
