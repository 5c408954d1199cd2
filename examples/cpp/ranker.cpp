// Trains a model that attends over each user's history, to tell whether an item is in it. Every
// batch has other lengths. There is no Python in the process.

#include <pliant/compile.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

constexpr int64_t kItems = 50;
constexpr int64_t kWidth = 32;

struct Ranker : torch::nn::Module {
  at::Tensor forward(const pliant::Jagged& seen, const at::Tensor& candidate) {
    const at::Tensor history = items(seen.values);
    const at::Tensor target = items(candidate);
    const at::Tensor scores = (history * seen.spread(target).values).sum(-1, true);
    const at::Tensor interest = seen.with(seen.with(scores).softmax().values * history).sum();
    return head(interest * target).squeeze(-1);
  }

  torch::nn::Embedding items = register_module("items", torch::nn::Embedding(kItems, kWidth));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 1));
};

void train() {
  at::manual_seed(0);
  Ranker model;
  const auto loss_of = [&](const pliant::Jagged& seen, const at::Tensor& candidate,
                           const at::Tensor& label) {
    return at::binary_cross_entropy_with_logits(model.forward(seen, candidate), label);
  };
  // It reads nothing that changes but the parameters' values.
  const auto compiled = pliant::compile(loss_of, {.fullgraph = true, .pure = true});
  torch::optim::Adam optimizer(model.parameters(), 0.02);

  for (int step = 1; step <= 200; ++step) {
    const int64_t users = 20 + step % 45;
    const at::Tensor offsets =
        at::constant_pad_nd(at::randint(30, {users}, at::kLong).cumsum(0), {1, 0});
    const pliant::Jagged seen{at::randint(kItems, {offsets[users].item<int64_t>()}, at::kLong),
                              offsets};
    const at::Tensor candidate = at::randint(kItems, {users}, at::kLong);
    const at::Tensor matches = seen.values.eq(seen.spread(candidate).values).to(at::kFloat);
    const at::Tensor label = seen.with(matches).sum().clamp_max(1);

    optimizer.zero_grad();
    const at::Tensor loss = compiled(seen, candidate, label);
    TORCH_CHECK(loss.allclose(loss_of(seen, candidate, label), 1e-4, 1e-6),
                "it differs from eager");
    loss.backward();
    optimizer.step();
    if (step % 40 == 1)
      std::cout << "step " << step << ": loss " << loss.item<float>() << ", as in eager\n";
  }
  std::cout << compiled.stats().calls << " calls, " << compiled.stats().compiles << " compile\n";
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
