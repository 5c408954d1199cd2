#include "jit/jit.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "support/guarded.h"

namespace pliant::jit {
namespace {

using ir::DType;
using ir::PointOp;
using kernel::Stride;
using Opcode = kernel::Instruction::Code;

// Every run generates its kernels, and leaves the user's cache alone.
// NOLINTNEXTLINE(concurrency-mt-unsafe)
[[maybe_unused]] const int kCacheIsOff = setenv("PLIANT_CACHE_DIR", "", 1);

/// Runs a body with one float cursor in and one out.
void run(const kernel::Body& body, float* in, int64_t in_step, float* out, int64_t out_step,
         int64_t columns) {
  const auto kind = [](int64_t step) {
    return step == 1 ? Stride::Unit : (step == 0 ? Stride::Still : Stride::Strided);
  };
  kernel::Variant variant;
  variant.set(0, kind(in_step));
  variant.set(1, kind(out_step));
  static std::vector<std::shared_ptr<const Code>> kept;
  const std::array cursors = {reinterpret_cast<char*>(in), reinterpret_cast<char*>(out)};
  const std::array<int64_t, 2> steps = {in_step * 4, out_step * 4};
  kept.emplace_back(compile(body, variant))
      ->function(cursors.data(), steps.data(), steps.data(), nullptr, 1, columns);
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

TEST(Jit, CodeReachesItsConstantsWhenTheFreePagesAreFarApart) {
  const auto map = [](size_t bytes) {
    return static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  };
  const auto compile_beside_weights = [&] {
    float in = 0.5;
    float out = 0;
    run(unary(PointOp::Neg), &in, 1, &out, 1, 1);
    // Mappings go downwards. One free page is left above the weights, and the next is below them.
    const size_t page = getpagesize();
    char* const hole = map(size_t{5} << 30) + (size_t{5} << 30) - page;
    while (map(page) > hole) continue;
    munmap(hole, page);
    run(unary(PointOp::Tanh), &in, 0, &out, 2, 1);
    std::_Exit(std::abs(out - std::tanh(in)) < 1e-6 ? 0 : 1);
  };
  EXPECT_EXIT(compile_beside_weights(), testing::ExitedWithCode(0), "");
}

TEST(Jit, StaysBetweenGuardPagesForEveryTypeStepAndTailLength) {
  for (const DType dtype :
       {DType::Bool, DType::I16, DType::BF16, DType::F32, DType::I64, DType::F64}) {
    const kernel::Body body = {{Opcode::Load, dtype, PointOp::Copy, 0},
                               {Opcode::Store, dtype, PointOp::Copy, 1, {0}}};
    for (const int64_t step : {1, 3}) {
      kernel::Variant variant;
      for (const size_t cursor : {0, 1})
        variant.set(cursor, step == 1 ? Stride::Unit : Stride::Strided);
      const auto code = compile(body, variant);
      const std::array<int64_t, 2> steps = {step * bytes(dtype), step * bytes(dtype)};
      for (int64_t i = 2; i < 140; ++i) {
        const int64_t last = (i / 2 - 1) * steps[0];
        const Guarded in(last + bytes(dtype), i % 2 == 0);
        const Guarded out(last + bytes(dtype), i % 2 == 0);
        in.data()[last] = 1;
        code->function(std::array{in.data(), out.data()}.data(), steps.data(), steps.data(),
                       nullptr, 1, i / 2);
        ASSERT_EQ(out.data()[last], 1);
      }
    }
  }
}

TEST(Jit, ARemainderHasTheBitsOfTheCLibrarys) {
  const kernel::Body body = {{Opcode::Load, DType::F32, PointOp::Copy, 0},
                             {Opcode::Load, DType::F32, PointOp::Copy, 1},
                             {Opcode::Apply, DType::F32, PointOp::Rem, -1, {0, 1}},
                             {Opcode::Store, DType::F32, PointOp::Copy, 2, {2}}};
  kernel::Variant variant;
  for (const size_t cursor : {0, 2}) variant.set(cursor, Stride::Unit);
  const auto code = compile(body, variant);
  std::vector<float> in;
  for (uint64_t bits = 0; bits < uint64_t{1} << 32; bits += 1 << 17) {
    for (const uint32_t low : {0, 77777})
      in.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits) + low));
  }
  std::vector<float> out(in.size());
  for (float divisor : {1.0F, -0.3F, 3e-41F, 7e30F, 0.0F, INFINITY}) {
    const std::array cursors = {reinterpret_cast<char*>(in.data()),
                                reinterpret_cast<char*>(&divisor),
                                reinterpret_cast<char*>(out.data())};
    const std::array<int64_t, 3> steps = {4, 0, 4};
    code->function(cursors.data(), steps.data(), steps.data(), nullptr, 1, std::ssize(in));
    for (size_t i = 0; i < in.size(); ++i) {
      const float wanted = std::fmod(in[i], divisor);
      ASSERT_TRUE(std::isnan(wanted)
                      ? std::isnan(out[i])
                      : std::bit_cast<int32_t>(out[i]) == std::bit_cast<int32_t>(wanted))
          << in[i] << " by " << divisor;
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
