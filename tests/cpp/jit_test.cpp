#include "jit/jit.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <numeric>

namespace pliant::jit {
namespace {

using ir::DType;
using ir::PointOp;
using kernel::Step;
using Opcode = kernel::Instruction::Code;

/// Runs a body with one float stream in and one out.
void run(const kernel::Body& body, float* in, int64_t in_step, float* out, int64_t out_step,
         int64_t columns) {
  const auto kind = [](int64_t step) {
    return step == 1 ? Step::Unit : (step == 0 ? Step::Still : Step::Strided);
  };
  kernel::Variant variant;
  variant.set(0, kind(in_step));
  variant.set(1, kind(out_step));
  static std::vector<std::shared_ptr<const Code>> kept;
  const std::array streams = {reinterpret_cast<char*>(in), reinterpret_cast<char*>(out)};
  const std::array<int64_t, 2> steps = {in_step * 4, out_step * 4};
  kept.emplace_back(compile(body, variant))
      ->function(streams.data(), steps.data(), steps.data(), nullptr, 1, columns);
}

kernel::Body unary(PointOp op) {
  return {{Opcode::Load, DType::F32, PointOp::Copy, 0},
          {Opcode::Apply, DType::F32, op, -1, {0}},
          {Opcode::Store, DType::F32, PointOp::Copy, 1, {1}}};
}

TEST(Jit, EveryTailLengthAndStepWritesExactlyItsElements) {
  constexpr float kUntouched = 0.5;
  std::vector<float> in(256);
  std::iota(in.begin(), in.end(), 1);
  for (const auto& [in_step, out_step] :
       {std::pair<int64_t, int64_t>{1, 1}, {0, 1}, {3, 1}, {1, 2}}) {
    for (int64_t n = 1; n <= 70; ++n) {
      std::vector<float> out(256, kUntouched);
      std::vector<float> wanted = out;
      for (int64_t i = 0; i < n; ++i) wanted[i * out_step] = -in[i * in_step];
      run(unary(PointOp::Neg), in.data(), in_step, out.data(), out_step, n);
      ASSERT_EQ(out, wanted) << n << " elements, steps " << in_step << " and " << out_step;
    }
  }
}

TEST(Jit, AReductionIgnoresTheLanesPastItsRow) {
  const kernel::Body body = {{Opcode::Load, DType::F32, PointOp::Copy, 0},
                             {Opcode::Accumulate, DType::F32, PointOp::Max, 1, {0}}};
  std::vector<float> in(100);
  std::iota(in.begin(), in.end(), -100);
  for (int64_t n = 1; n <= 70; ++n) {
    float largest = -INFINITY;
    run(body, in.data(), 1, &largest, 0, n);
    ASSERT_EQ(largest, in[n - 1]);
  }
}

TEST(Jit, ExpIsWithinOneUlpOverAllFloats) {
  constexpr uint64_t kStride = 4099;
  std::vector<float> in = {INFINITY, -INFINITY, NAN, 88.72F, 88.73F, -87.4F, -103.9F, -104.1F};
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += kStride)
    in.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  std::vector<float> out(in.size());
  run(unary(PointOp::Exp), in.data(), 1, out.data(), 1, std::ssize(in));
  for (size_t i = 0; i < in.size(); ++i) {
    const auto wanted = static_cast<float>(std::exp(static_cast<double>(in[i])));
    ASSERT_EQ(std::isnan(out[i]), std::isnan(wanted)) << in[i];
    if (std::isnan(wanted)) continue;
    ASSERT_LE(std::abs(std::bit_cast<int32_t>(out[i]) - std::bit_cast<int32_t>(wanted)), 1)
        << in[i];
  }
}

TEST(Jit, EqualBodiesShareCodeUntilItIsDropped) {
  const int64_t before = compiled_count();
  auto code = compile(unary(PointOp::Floor), {});
  EXPECT_EQ(compile(unary(PointOp::Floor), {}), code);
  EXPECT_EQ(compiled_count(), before + 1);
  code.reset();
  code = compile(unary(PointOp::Floor), {});
  EXPECT_EQ(compiled_count(), before + 2);
}

}  // namespace
}  // namespace pliant::jit
