#include "ir/intervals.h"

#include <gmock/gmock.h>

#include <cmath>

namespace pliant::ir {
namespace {

using Code = IntervalStep::Code;

/// Whether the step, on these two operands, is sure to stay within the limit.
bool stays_within(IntervalStep step, Interval a, Interval b, double limit) {
  step.b = 1;
  const std::vector<IntervalStep> program = {{.code = Code::Measured, .a = 0},
                                             {.code = Code::Measured, .a = 1},
                                             step,
                                             {.code = Code::Number},
                                             {.code = Code::Require, .a = 2, .b = 3}};
  return holds(decode_intervals(encode(program)), std::array{limit}, std::array{a, b});
}

bool is_number(PointOp op, Interval a, Interval b = {}) {
  return stays_within({Code::Apply, op, DType::F32}, a, b, INFINITY);
}

TEST(Intervals, FindEveryWayToNaN) {
  EXPECT_TRUE(is_number(PointOp::Mul, {1, 2}, {0, INFINITY}));
  EXPECT_FALSE(is_number(PointOp::Mul, {-1, 2}, {1, INFINITY}));
  EXPECT_TRUE(is_number(PointOp::Add, {0, INFINITY}, {-1, INFINITY}));
  EXPECT_FALSE(is_number(PointOp::Sub, {0, INFINITY}, {-1, INFINITY}));
  EXPECT_TRUE(is_number(PointOp::Div, {-1, 1}, {1, INFINITY}));
  EXPECT_FALSE(is_number(PointOp::Div, {-1, 1}, {0, 1}));
  EXPECT_FALSE(is_number(PointOp::Div, {1, INFINITY}, {1, INFINITY}));
  EXPECT_FALSE(is_number(PointOp::Sqrt, {-1e-30, 1}));
  EXPECT_FALSE(is_number(PointOp::Sin, {0, INFINITY}));
  EXPECT_FALSE(is_number(PointOp::Max, {0, NAN}, {0, 1}));
  EXPECT_FALSE(is_number(PointOp::Atan, {0, 1}));  // which has no rule
}

TEST(Intervals, OverflowWhereTheirDtypeDoes) {
  const auto is_finite = [](Code code, DType dtype, Interval b) {
    return stays_within({code, PointOp::Mul, dtype}, {-300, 300}, b, greatest(DType::F64));
  };
  EXPECT_TRUE(is_finite(Code::Square, DType::BF16, {}));
  EXPECT_FALSE(is_finite(Code::Square, DType::F16, {}));
  EXPECT_TRUE(is_finite(Code::Sum, DType::F16, {64, 64}));
  EXPECT_FALSE(is_finite(Code::Sum, DType::F16, {256, 256}));
}

TEST(Intervals, RefuseWhatIsNoProgram) {
  EXPECT_THROW(decode_intervals(std::array<int64_t, 3>{}), std::invalid_argument);
  EXPECT_THROW(decode_intervals(std::array<int64_t, 5>{99}), std::invalid_argument);
  EXPECT_THROW(holds(std::array{IntervalStep{Code::Apply}}, {}, {}), std::out_of_range);
}

}  // namespace
}  // namespace pliant::ir
