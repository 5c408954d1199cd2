#include <gmock/gmock.h>

#include <bit>
#include <cmath>

#include "jit/jit.h"

namespace pliant::jit {
namespace {

using ir::DType;
using ir::PointOp;

std::vector<float> apply_to(PointOp op, std::vector<float> in) {
  using Opcode = kernel::Instruction::Code;
  kernel::Variant variant;
  for (const size_t cursor : {0, 1}) variant.set(cursor, kernel::Stride::Unit);
  const kernel::Body body = {
      {.code = Opcode::Load, .dtype = DType::F32, .slot = 0},
      {.code = Opcode::Apply, .dtype = DType::F32, .op = op, .operands = {0}},
      {.code = Opcode::Store, .dtype = DType::F32, .slot = 1, .operands = {1}}};
  char* const data = reinterpret_cast<char*>(in.data());
  const std::array cursors = {data, data};
  const std::array<int64_t, 2> steps = {sizeof(float), sizeof(float)};
  compile(body, variant)
      ->function(cursors.data(), steps.data(), steps.data(), nullptr, 1, std::ssize(in));
  return in;
}

/// The largest error in ulp, over floats of every sign and exponent and those at which a formula
/// changes. A wrong sign, infinity or NaN counts as infinitely wrong.
double worst_error(PointOp op, double (*exact)(double)) {
  constexpr uint64_t kStride = 2039;
  std::vector<float> in;
  for (const float edge :
       {0.0F, 0x1p-126F, 0.70710678F, 0.875F, 1.0F, 4.0F, 10.0F, INFINITY, NAN}) {
    for (const float x : {std::nextafter(edge, 0.0F), edge, std::nextafter(edge, INFINITY)})
      in.insert(in.end(), {x, -x});
  }
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += kStride)
    in.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  const std::vector<float> out = apply_to(op, in);
  double worst = 0;
  for (size_t i = 0; i < in.size(); ++i) {
    const double wanted = exact(in[i]);
    if (std::isnan(wanted) && std::isnan(out[i])) continue;
    if (std::isnan(wanted - out[i]) ? wanted != out[i]
                                    : std::signbit(wanted) != std::signbit(out[i]))
      return INFINITY;
    if (wanted == out[i]) continue;
    const double ulp = std::ldexp(1, std::clamp(std::ilogb(wanted), -126, 127) - 23);
    worst = std::max(worst, std::abs(out[i] - wanted) / ulp);
  }
  return worst;
}

TEST(Maths, ErfIsWithinAboutTwoUlp) { EXPECT_LE(worst_error(PointOp::Erf, std::erf), 2.1); }
TEST(Maths, TanhIsWithinTwoUlp) { EXPECT_LE(worst_error(PointOp::Tanh, std::tanh), 2); }
TEST(Maths, LogIsWithinAboutOneUlp) { EXPECT_LE(worst_error(PointOp::Log, std::log), 1.3); }

}  // namespace
}  // namespace pliant::jit
