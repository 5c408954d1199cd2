#include "pliant/compile.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <torch/csrc/autograd/autograd.h>

#include <thread>

#include "../support/guarded.h"
#include "fixtures.h"

namespace pliant {
namespace {

using at::Tensor;

/// Each test runs for a function that is declared pure, and for one that is not.
class Compile : public testing::TestWithParam<bool> {
 protected:
  const Options whole{.fullgraph = true, .pure = GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Pure, Compile, testing::Bool());

std::vector<Tensor> with_gradients(const Tensor& result, const std::vector<Tensor>& leaves) {
  std::vector<Tensor> all = torch::autograd::grad({result.sin().sum()}, leaves);
  all.push_back(result);
  return all;
}

TEST_P(Compile, OneCompileServesEverySizeWithItsGradients) {
  const Tensor weight = at::randn({5, 4}).requires_grad_();
  const auto function = [&](const Tensor& x) {
    return at::gelu(at::linear(x, weight)).softmax(-1).reshape_symint({x.sym_size(0) * 5});
  };
  const auto compiled = compile(function, whole);
  for (const int64_t rows : {3, 1, 0, 70}) {
    const Tensor x = at::randn({rows, 4}).requires_grad_();
    EXPECT_TRUE(std::ranges::equal(with_gradients(compiled(x), {x, weight}),
                                   with_gradients(function(x), {x, weight}), agree));
    weight.detach().mul_(2);
  }
  EXPECT_EQ(compiled.stats().captures, 1);
  EXPECT_EQ(compiled.stats().eager_calls, 0);
}

TEST_P(Compile, TakesAndReturnsStructures) {
  const auto compiled = compile(
      [](const std::vector<Tensor>& parts, double scale, const Tensor& absent) {
        return std::tuple(at::cat(parts) * scale, std::vector{parts[0], absent}, std::ssize(parts));
      },
      whole);
  for (const auto& [count, scale] : {std::pair(2, 0.5), {2, 0.5}, {3, 0.5}, {2, 3.0}}) {
    const std::vector<Tensor> parts = at::randn({count, 4}).unbind();
    const auto [joined, same, size] = compiled(parts, scale, Tensor());
    EXPECT_TRUE(agree(joined, at::cat(parts) * scale));
    EXPECT_TRUE(same[0].is_same(parts[0]) && !same[1].defined());
    EXPECT_EQ(size, count);
  }
  EXPECT_EQ(compiled.stats().captures, 3);
}

TEST_P(Compile, WritesOnceAndFollowsBranchesOnData) {
  const Tensor total = at::zeros({});
  const auto compiled = compile(
      [&](const Tensor& x) {
        const Tensor kept = x.index({x > 0});
        total.add_(kept.sum());
        if (total.gt(10).item<bool>()) x.neg_();
      },
      whole);
  for (const int64_t size : {3, 4, 5}) {
    const Tensor x = at::ones({size});
    compiled(x);
    EXPECT_EQ(x.sum().item<float>(), size == 5 ? -5 : size);
  }
  EXPECT_EQ(total.item<float>(), 12);
  EXPECT_EQ(compiled.stats().compiles, GetParam() ? 2 : 3);  // a trace for each side, or each piece
  EXPECT_EQ(compiled.stats().eager_calls, 0);
}

TEST_P(Compile, NoticesThatACapturedTensorIsGone) {
  Tensor gain = at::ones({3});
  const auto compiled = compile([&](const Tensor& x) { return x * gain; }, whole);
  EXPECT_TRUE(agree(compiled(at::ones({3})), gain));
  gain = at::full({3}, 2.0);
  EXPECT_TRUE(agree(compiled(at::ones({3})), gain));
  EXPECT_EQ(compiled.stats().compiles, 1);
}

TEST(Pure, FallsBackOnRawMemory) {
  std::array data = {1.0F, 2.0F};
  const auto reads = [](const Tensor& x) { return x * x.const_data_ptr<float>()[0]; };
  const auto wraps = [&](const Tensor& x) { return x * at::from_blob(data.data(), {2}); };
  for (const auto& function : std::array<std::function<Tensor(const Tensor&)>, 2>{reads, wraps}) {
    const Warnings warnings;
    const auto compiled = compile(function, {.pure = true});
    for (const Tensor& x : at::randn({3, 2}).unbind()) {
      EXPECT_TRUE(agree(compiled(x), function(x)));
      data[0] += 1;
    }
    EXPECT_EQ(compiled.stats().eager_calls, 3);
    EXPECT_EQ(compiled.stats().captures, 1);
    EXPECT_EQ(warnings.count(), 1);
    EXPECT_THROW(compile(function, {.fullgraph = true, .pure = true})(at::ones({2})), CaptureError);
  }
}

TEST_P(Compile, ThrowsEagersErrors) {
  const auto compiled =
      compile([](const Tensor& x, const Tensor& i) { return x.index_select(0, i); }, whole);
  for (int round = 0; round < 2; ++round) {
    EXPECT_THROW(compiled(at::ones({3}), at::full({1}, 7, at::kLong)), c10::Error);
    EXPECT_EQ(compiled(at::arange(9.0), at::full({1}, 7, at::kLong)).item<float>(), 7);
    EXPECT_EQ(compiled.stats().eager_calls, round + (GetParam() ? 1 : 0));
  }
  EXPECT_EQ(compiled.stats().compiles, 1);
}

TEST_P(Compile, AFixedSizeEndsAtTheLimit) {
  const auto compiled = compile([](const Tensor& x) { return x / x.size(0); },
                                {.fullgraph = true, .recompile_limit = 2, .pure = GetParam()});
  for (const int64_t size : {2, 4, 2}) EXPECT_EQ(compiled(at::ones({size})).sum().item<float>(), 1);
  EXPECT_THROW(compiled(at::ones({8})), CaptureError);
}

TEST_P(Compile, ServesManyThreadsAndNests) {
  const auto inner = compile([](const Tensor& x) { return x.sin().matmul(x.t()); }, whole);
  const auto outer = compile([&](const Tensor& x) { return inner(x) + 1; }, whole);
  std::vector<std::jthread> threads;
  threads.reserve(6);
  for (int64_t thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t i = 0; i < 40; ++i) {
        const Tensor x = at::randn({thread + i, 8});
        EXPECT_TRUE(agree(outer(x), x.sin().matmul(x.t()) + 1));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(outer.stats().captures, 1);
}

TEST_P(Compile, WarnsOnceForEachCauseOfAFallback) {
  const Warnings warnings;
  const auto function = [](const Tensor& x) { return x * 2; };
  const auto compiled = compile(function, {.pure = GetParam()});
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(agree(compiled(at::ones({2}).to_sparse()).to_dense(), at::full({2}, 2.0)));
    EXPECT_TRUE(compiled(at::ones({2}, at::kMeta)).is_meta());
    EXPECT_TRUE(agree(compiled(at::ones({2})), at::full({2}, 2.0)));
  }
  EXPECT_EQ(compiled.stats().eager_calls, 4);
  EXPECT_EQ(warnings.count(), 2);
}

TEST_P(Compile, FallsBackIfNoMemoryCanBeMadeExecutable) {
  const auto call_in_sandbox = [] {
    constexpr int kSetMemoryDenyWriteExecute = 65;
    if (prctl(kSetMemoryDenyWriteExecute, 1L, 0L, 0L, 0L) != 0) std::_Exit(0);  // before Linux 6.3
    const Warnings warnings;
    const auto function = [](const Tensor& x) { return x.atan().cosh() - x; };
    const auto compiled = compile(function, {.pure = GetParam()});
    const Tensor x = at::randn({5});
    const bool is_right = agree(compiled(x), function(x)) && agree(compiled(x), function(x));
    std::_Exit(is_right && warnings.count() == 1 && compiled.stats().eager_calls == 2 ? 0 : 1);
  };
  EXPECT_EXIT(call_in_sandbox(), testing::ExitedWithCode(0), "");
}

TEST(Manual, ItsSnippetRuns) {
  const at::Tensor weight = at::randn({8, 4});
  const auto pool = pliant::compile(
      [&](const pliant::Jagged& x) { return x.with(at::linear(x.values, weight).relu()).sum(); });
  const at::Tensor offsets = at::tensor({0L, 2L, 2L, 7L});
  const at::Tensor pooled = pool({at::randn({7, 4}), offsets});  // [3, 8]
  EXPECT_TRUE(agree(pooled[1], at::zeros({8})));
  EXPECT_EQ(pool.stats().eager_calls, 0);
}

TEST_P(Compile, AJaggedBatchMeansItsRows) {
  const auto compiled = compile(
      [](const Jagged& x) {
        const Jagged mixed = attention(x, x, x, true);
        return x.with(mixed.softmax().values * x.spread(x.mean()).values).sum();
      },
      whole);
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{3, 1, 6}, {2, 0, 9, 1}, {1}}) {
    const Tensor offsets = at::constant_pad_nd(at::tensor(lengths).cumsum(0), {1, 0});
    const Tensor values = at::randn({offsets[-1].item<int64_t>(), 2, 4}).requires_grad_();
    std::vector<Tensor> rows;
    for (const Tensor& row : values.split_with_sizes(lengths)) {
      const Tensor heads = row.transpose(0, 1);
      const Tensor mixed = at::scaled_dot_product_attention(heads, heads, heads, {}, 0, true);
      rows.push_back((mixed.transpose(0, 1).softmax(0) * row.mean(0)).sum(0));
    }
    EXPECT_TRUE(std::ranges::equal(with_gradients(compiled({values, offsets}), {values}),
                                   with_gradients(at::stack(rows), {values}), agree));
  }
  EXPECT_EQ(compiled.stats().compiles, GetParam() ? 1 : 2);  // `spread` compares two sizes
  EXPECT_EQ(compiled.stats().eager_calls, 0);
  const Tensor values = at::randn({4, 2, 4}).requires_grad_();
  EXPECT_THROW(compiled({values, at::tensor({0L, 9L, 4L})}), c10::Error);
}

Tensor guarded(const Tensor& x, bool at_end) {
  const auto memory = std::make_shared<Guarded>(x.nbytes(), at_end);
  return at::from_blob(
             memory->data(), x.sizes(), [memory](void* /*data*/) {}, x.options())
      .copy_(x);
}

TEST_P(Compile, OperandsAreReadWithinTheirMemoryAtEveryTailLength) {
  const auto function = [](const Tensor& x, const Tensor& w, const Tensor& rows) {
    const Tensor heads = x.unsqueeze(0).unsqueeze(0);
    return at::cat({at::linear(x, w).relu().flatten(), x.t().matmul(x).flatten(), x.sum(0),
                    x.flip(1).softmax(1).flatten(), w.index_select(0, rows).amax(1),
                    at::scaled_dot_product_attention(heads, heads, heads).flatten()});
  };
  const auto compiled = compile(function, whole);
  for (int64_t columns = 1; columns <= 67; ++columns) {
    for (const int64_t rows : {1, 2, 5, 7, 33}) {
      const Tensor x = at::randn({rows, columns}) / 4;
      const Tensor w = at::randn({columns % 19 + 1, columns});
      const Tensor index = at::randint(w.size(0), {columns}, at::kLong);
      for (const bool at_end : {true, false})
        EXPECT_TRUE(agree(compiled(guarded(x, at_end), guarded(w, at_end), guarded(index, at_end)),
                          function(x, w, index)));
    }
  }
  EXPECT_EQ(compiled.stats().eager_calls, 0);
}

}  // namespace
}  // namespace pliant
