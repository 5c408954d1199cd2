// These run in a process of their own, on the simulated GPU.

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include "fixtures.h"
#include "pliant/compile.h"
#include "pliant/jagged.h"

namespace pliant {
namespace {

using at::Tensor;

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    const char* driver = std::getenv("_PLIANT_TEST_DRIVER");  // NOLINT(concurrency-mt-unsafe)
    ASSERT_TRUE(driver != nullptr && dlopen(driver, RTLD_NOW) != nullptr);
  }

  const c10::Device device{c10::kPrivateUse1, 0};
};

TEST_F(Gpu, OneCompileServesEverySizeWithItsGradient) {
  const Tensor weight = at::randn({5, 4}).to(device).requires_grad_();
  const auto function = [&](const Tensor& x) {
    const Tensor y = at::linear(x, weight).softmax(-1);
    return y * at::arange(5, at::device(y.device()));
  };
  for (const bool pure : {false, true}) {
    const auto compiled = compile(function, {.fullgraph = true, .pure = pure});
    for (const int64_t rows : {3, 1, 0, 70}) {
      const Tensor x = at::randn({rows, 4}).to(device);
      const Tensor got = compiled(x);
      const Tensor wanted = function(x);
      EXPECT_TRUE(agree(got, wanted));
      EXPECT_TRUE(agree(torch::autograd::grad({got.sum()}, {weight})[0],
                        torch::autograd::grad({wanted.sum()}, {weight})[0]));
    }
    EXPECT_EQ(compiled.stats().compiles, 1);
    EXPECT_EQ(compiled.stats().eager_calls, 0);
  }
}

TEST_F(Gpu, JaggedRowsTakeOffsetsOnEitherDeviceAndRefuseBadOnes) {
  const auto mean = [](const Jagged& x) { return x.mean(); };
  for (const c10::Device where : {device, c10::Device(c10::kCPU)}) {
    const auto compiled = compile(mean, {.fullgraph = true});
    for (const int64_t tokens : {5, 40}) {
      const Jagged x{at::randn({tokens, 3}), at::tensor({0L, 2L, tokens})};
      EXPECT_TRUE(
          agree(compiled(Jagged{x.values.to(device), x.offsets.to(where)}).cpu(), x.mean()));
    }
    EXPECT_EQ(compiled.stats().compiles, 1);
    EXPECT_EQ(compiled.stats().eager_calls, 0);
    const Jagged bad{at::randn({5, 3}).to(device), at::tensor({0L, 9L, 5L}).to(where)};
    EXPECT_THROW(compiled(bad), c10::Error);
  }
}

}  // namespace
}  // namespace pliant
