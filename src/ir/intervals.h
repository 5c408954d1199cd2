// Interval arithmetic on whole tensors. A program of it is made with a graph, and runs in each
// call.
#pragma once

#include <span>
#include <vector>

#include "ir/scalar_ops.h"

namespace pliant::ir {

/// Holds every element of a tensor. It may reach infinity. If an element may be NaN, an end is.
struct Interval {
  double low = 0, high = 0;
};

/// Makes one interval. Unless its code says otherwise, `a` and `b` are positions of earlier steps.
struct IntervalStep {
  enum class Code : uint8_t {
    Number,    // number `a` of the program
    Measured,  // the least and the greatest element of its tensor `a`
    Any,       // all of `dtype`, which is no float
    Apply,     // `op` on elements of `a` and `b`, rounded to `dtype`. Select stands for either.
    Square,    // of each element of `a`
    Sum,       // of `b` elements of `a`
    Limit,     // `a`, which is known to be no larger in magnitude than `b` can be
    Require,   // that it is no larger
  };
  Code code;
  PointOp op = PointOp::Copy;
  DType dtype = DType::F64;
  int a = 0, b = 0;
};

/// Whether Apply knows anything about this op.
bool has_interval_rule(PointOp op);

/// The greatest finite number of a dtype, and the least normal one of a float.
double greatest(DType dtype);
double least_normal(DType dtype);

/// Whether all that the program requires is sure to hold.
bool holds(std::span<const IntervalStep> program, std::span<const double> numbers,
           std::span<const Interval> measured);

/// As an argument of an operator. Decoding throws for what is not a program.
std::vector<int64_t> encode(std::span<const IntervalStep> program);
std::vector<IntervalStep> decode_intervals(std::span<const int64_t> code);

}  // namespace pliant::ir
