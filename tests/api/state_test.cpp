// Functions that read and change state, which are not declared pure.

#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformerlayer.h>

#include <future>
#include <thread>

#include <torch/csrc/autograd/autograd.h>

#include "fixtures.h"
#include "pliant/compile.h"

namespace pliant {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Calls one program compiled and its twin eagerly, at several sizes. `change` is applied to both
/// before each call. Results, gradients, written arguments and the random stream must agree, and
/// the second of two equal rounds must capture nothing.
template <class Program>
Stats expect_eagers(const std::function<void(Program&, int call)>& change = {},
                    bool has_gradients = true) {
  const auto make = [] {
    at::manual_seed(0);
    return std::make_shared<Program>();
  };
  const auto ours = make();
  const auto theirs = make();
  const auto compiled = compile([&](const Tensor& x) { return (*ours)(x); }, {.fullgraph = true});
  int64_t captures = 0;
  for (int call = 0; call < 12; ++call) {
    SCOPED_TRACE(testing::Message() << "call " << call);
    if (call == 8) captures = compiled.stats().captures;
    const Tensor given = at::randn({std::array{3, 5, 2, 7}[call % 4], 4});
    const auto outcome = [&](Program& program, const auto& function) {
      if (change) change(program, call % 4);
      at::manual_seed(call);
      const Tensor leaf = given.clone().requires_grad_(has_gradients);
      const Tensor x = leaf.clone();
      const Tensor result = function(x);
      if (result.requires_grad()) result.sin().sum().backward();
      return std::vector{result, x, leaf.grad().defined() ? leaf.grad() : leaf, at::rand({2})};
    };
    EXPECT_TRUE(
        std::ranges::equal(outcome(*ours, compiled), outcome(*theirs, std::ref(*theirs)), agree));
  }
  EXPECT_EQ(compiled.stats().captures, captures);
  EXPECT_GT(captures, 0);
  EXPECT_EQ(compiled.stats().eager_calls, 0);
  return compiled.stats();
}

TEST(State, EvalAndTrainEachHaveTheirTraces) {
  struct Program {
    torch::nn::Linear linear{4, 6};
    torch::nn::BatchNorm1d norm{6};
    torch::nn::Dropout dropout{0.5};
    Tensor operator()(const Tensor& x) { return dropout(norm(linear(x))).relu(); }
  };
  expect_eagers<Program>([](Program& program, int call) {
    program.norm->train(call < 2);
    program.dropout->train(call % 2 == 0);
  });
}

TEST(State, CapturedNumbersFlagsAndTensorsAreReadOnEachCall) {
  struct Program {
    double scale = 1;
    bool negates = false;
    std::vector<Tensor> gains = at::randn({4, 4}).unbind();  // all stay alive
    Tensor gain;
    Tensor operator()(const Tensor& x) const { return (negates ? -x : x) * scale * gain; }
  };
  const Stats stats = expect_eagers<Program>([](Program& program, int call) {
    program.scale = call == 1 ? 2.5 : 1;
    program.negates = call == 2;
    program.gain = program.gains[call];
  });
  EXPECT_EQ(stats.compiles, 3);
}

TEST(State, SideEffectsHappenOnceAndSeeTrueValues) {
  struct Program {
    int calls = 0;
    double total = 0;
    Tensor operator()(const Tensor& x) {
      const Tensor y = x.tanh() * (++calls % 2 + 1);
      total += y.sum().item<double>();
      return total > 0 ? y + at::tensor(total).to(at::kFloat) : y.view_symint({y.sym_size(0) * 4});
    }
  };
  expect_eagers<Program>();
}

TEST(State, ATensorThatIsKeptHasItsValueAndItsHistory) {
  struct Program {
    Tensor cache = at::zeros({0, 4});
    Tensor operator()(const Tensor& x) {
      cache = at::cat({cache.detach(), x.sin()});
      return cache.mean(0) * x;
    }
  };
  EXPECT_LE(expect_eagers<Program>().captures, 2);

  Tensor hidden;
  Tensor weight;
  const auto compiled = compile([&](const Tensor& x) {
    if (!weight.defined()) weight = at::full({2}, 3.0).requires_grad_();
    hidden = x * weight;
    return hidden;
  });
  for (const float calls : {1.0F, 2.0F}) {
    compiled(at::ones({2})).mul_(2);
    hidden.sum().backward();
    EXPECT_EQ(hidden.const_data_ptr<float>()[1], 6);
    EXPECT_TRUE(agree(weight.grad(), at::full({2}, 2 * calls)));
  }
  EXPECT_EQ(compiled.stats().eager_calls, 0);
}

TEST(State, SizesAndRanksAreThoseOfThisCall) {
  struct Program {
    torch::nn::Conv1d convolution{4, 3, 2};
    Tensor operator()(const Tensor& x) {
      Tensor y = convolution(x.t().unsqueeze(0).contiguous()).squeeze();
      if (y.dim() == 1) y = y.exp();
      const c10::SymInt rows = y.sym_size(0);
      y = y.clone().unsqueeze_(0);
      return at::cat(y.chunk(2, 1)[0].unbind()).flatten().repeat_symint({rows}) / y.size(-1);
    }
  };
  expect_eagers<Program>();
}

TEST(State, TorchsOwnLayerGivesEagersResult) {
  struct Program {
    torch::nn::TransformerEncoderLayer layer{
        torch::nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8)};
    Tensor operator()(const Tensor& x) { return layer(x.unsqueeze(1)); }
  };
  expect_eagers<Program>([](Program& program, int call) { program.layer->train(call == 0); });
}

TEST(State, MemoryIsReadAndWrittenInProgramOrder) {
  struct Program {
    Tensor buffer = at::zeros({4});
    Tensor operator()(const Tensor& x) const {
      std::vector<float> own = {1, 2, 3, 4};
      Tensor y = x * at::from_blob(own.data(), {4});
      own.assign(4, 0);
      buffer.slice(0, 1).copy_(y[0].slice(0, 1));
      x.add_(1);
      auto* const first = x.data_ptr<float>();
      y = y + x;
      *first = buffer.const_data_ptr<float>()[1];
      return y * x;
    }
  };
  expect_eagers<Program>({}, false);
}

TEST(State, ModesAndSeedsHoldForTheOpsThatWereIssuedUnderThem) {
  struct Program {
    Tensor weight = at::randn({4, 4}).requires_grad_();
    Tensor operator()(const Tensor& x) const {
      at::manual_seed(3);
      const Tensor noise = at::rand_like(x);
      at::manual_seed(3);
      const Tensor zeros = noise - at::rand_like(x);
      at::autocast::set_autocast_enabled(at::kCPU, true);
      const Tensor rounded = x.detach().matmul(weight.detach());
      at::autocast::set_autocast_enabled(at::kCPU, false);
      EXPECT_EQ(rounded.scalar_type(), at::kBFloat16);
      const Tensor fixed = (at::NoGradGuard(), x.exp());
      weight.set_requires_grad(false);
      const Tensor frozen = x.matmul(weight);
      weight.set_requires_grad(true);
      EXPECT_FALSE(weight.grad().defined());
      return zeros + rounded + fixed * frozen;
    }
  };
  expect_eagers<Program>();
}

struct Scaled : torch::autograd::Function<Scaled> {
  static Tensor forward(AutogradContext* context, const Tensor& weight, const Tensor& x) {
    context->save_for_backward({weight, x});
    return (x * weight).contiguous();
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const variable_list saved = context->get_saved_variables();
    return {(gradients[0] * saved[1]).sum(0), gradients[0] * saved[0] * 7};
  }
};

TEST(State, CustomFunctionsAndHooksGetTheirGradients) {
  struct Program {
    Tensor weight = at::randn({4}).requires_grad_();
    Tensor operator()(const Tensor& x) const {
      const Tensor hidden = x.sin();
      const Tensor y = hidden.cos();
      const Tensor z = Scaled::apply(weight, Scaled::apply(weight, y));
      hidden.register_hook([](const Tensor& gradient) { return gradient * 3; });
      return z.relu_() + hidden;
    }
  };
  expect_eagers<Program>();
}

TEST(State, AFunctionMayRunItsOwnBackward) {
  struct Program {
    Tensor weight = at::randn({4, 4}).requires_grad_();
    Tensor operator()(const Tensor& x) const {
      const Tensor point = x.detach().requires_grad_();
      const Tensor slope = torch::autograd::grad({point.matmul(weight).tanh().sum()}, {point})[0];
      (x.matmul(weight) - slope).square().mean().backward();
      const at::NoGradGuard no_grad;
      weight.sub_(weight.grad() * 0.1);
      weight.mutable_grad().reset();
      return weight + 0;
    }
  };
  expect_eagers<Program>({}, false);
}

TEST(State, AnotherThreadMayUseWhatTheFunctionHasMade) {
  struct Program {
    Tensor operator()(const Tensor& x) const {
      const Tensor y = x.sin();
      return std::async(std::launch::async, [&] { return y.sum(0); }).get() * x;
    }
  };
  expect_eagers<Program>();
}

TEST(State, AnExceptionLeavesTheWritesBeforeIt) {
  const auto compiled = compile([](const Tensor& x) {
    x.add_(1);
    throw std::domain_error("no");
  });
  const Tensor x = at::zeros({2});
  for (int call = 0; call < 2; ++call) EXPECT_THROW(compiled(x), std::domain_error);
  EXPECT_TRUE(agree(x, at::full({2}, 2.0)));
  EXPECT_EQ(compiled.stats().compiles, 1);
}

TEST(State, ANumberThatKeepsChangingStaysRightPastTheLimit) {
  const Warnings warnings;
  int step = 0;
  const auto compiled =
      compile([&](const Tensor& x) { return x.exp() * ++step + 1; }, {.recompile_limit = 3});
  for (int call = 1; call <= 6; ++call) EXPECT_EQ(compiled(at::zeros({1})).item<float>(), call + 1);
  EXPECT_EQ(compiled.stats().captures, 3);
  EXPECT_EQ(compiled.stats().eager_calls, 3);
  EXPECT_EQ(warnings.count(), 1);
}

TEST(State, APureFunctionRunsOnlyToBeTraced) {
  int runs = 0;
  const auto compiled = compile([&](const Tensor& x) { return ++runs, x + 1; }, {.pure = true});
  for (const int64_t size : {2, 3, 4})
    EXPECT_TRUE(agree(compiled(at::zeros({size})), at::ones({size})));
  EXPECT_EQ(runs, 1);
}

/// Only one side of its branch can be captured.
Tensor scale_by_first_if_positive(const Tensor& x) {
  return (x.sum() > 0).item<bool>() ? x * x.const_data_ptr<float>()[0] : x - 1;
}

TEST(Policy, ARefusalBehindABranchLeavesTheOtherSideCompiled) {
  const Warnings warnings;
  const auto compiled = compile(scale_by_first_if_positive, {.pure = true});
  for (const Tensor& x : {at::full({3}, 2.0), at::full({3}, -2.0), at::full({5}, -1.0)})
    EXPECT_TRUE(agree(compiled(x), scale_by_first_if_positive(x)));
  EXPECT_EQ(compiled.stats().eager_calls, 1);
  EXPECT_EQ(compiled.stats().compiles, 1);
  EXPECT_EQ(warnings.count(), 1);
}

TEST(Policy, AFreedTensorGivesBackItsRoomAfterTheLimitIsReached) {
  const Warnings warnings;
  Tensor weight = at::full({1}, 2.0);
  const auto compiled =
      compile([&](const Tensor& x) { return x * weight; }, {.recompile_limit = 1, .pure = true});
  compiled(at::ones({3}));
  compiled(at::ones({3, 2}));
  EXPECT_EQ(compiled.stats().eager_calls, 1);

  weight = at::full({1}, 3.0);
  for (const int64_t size : {3, 5})
    EXPECT_TRUE(agree(compiled(at::ones({size})), at::full({size}, 3.0)));
  EXPECT_EQ(compiled.stats().eager_calls, 1);
}

TEST(Policy, AWarningIsGivenWithoutTheFunctionsLock) {
  struct Handler final : c10::WarningHandler {
    std::function<void()> action;
    void process(const c10::Warning& /*warning*/) override { action(); }
  };
  const auto compiled = compile(scale_by_first_if_positive, {.pure = true});
  int64_t calls = 0;
  Handler handler;
  handler.action = [&] { std::thread([&] { calls = compiled.stats().calls; }).join(); };
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  compiled(at::full({3}, 2.0));
  EXPECT_EQ(calls, 1);
}

TEST(Policy, CapturesThatKeepFailingBecomeRare) {
  const Warnings warnings;
  const auto compiled = compile(scale_by_first_if_positive, {.pure = true});
  for (int call = 0; call < 100; ++call)
    EXPECT_TRUE(agree(compiled(at::full({3}, 2.0)), at::full({3}, 4.0)));
  EXPECT_EQ(compiled.stats().eager_calls, 100);
  EXPECT_LT(compiled.stats().captures, 10);
  EXPECT_EQ(warnings.count(), 1);
}

}  // namespace
}  // namespace pliant
