#include "capture/calls/result_sizes.h"

namespace pliant::capture {
namespace {

using Prediction = std::vector<std::optional<Sizes>>;
using Predict = std::function<Prediction(const OpCall&)>;

Sizes like(const OpCall& call, size_t i) {
  return call.facts.simplify(call.traced(i).window().sizes);
}

/// An argument with a number for each of `count` dimensions, of which one may stand for all.
Sizes for_each_dim(const OpCall& call, std::string_view name, size_t count, Sizes otherwise = {}) {
  const auto position = call.op.schema().argumentIndexWithName(name);
  Sizes numbers = position ? call.numbers(*position) : Sizes();
  if (numbers.empty()) numbers = std::move(otherwise);
  numbers.resize(count, Expr(numbers.at(0)));
  return numbers;
}

/// The first operand's sizes, with these in place of the last few.
Sizes ending_in(const OpCall& call, const Sizes& last) {
  Sizes sizes = like(call, 0);
  std::ranges::copy(last, sizes.end() - std::ssize(last));
  return sizes;
}

/// Those of the operands that have one, which come first among the tensors that are kept.
Prediction attention_gradients(const OpCall& call) {
  const Tensors kept = call[2].toTensorVector();
  Prediction sizes;
  for (size_t i = 0; i < call.example_results().size(); ++i) {
    if (call.example_results()[i].toTensor().defined())
      sizes.emplace_back(call.facts.simplify(Traced::of(kept[i])->window().sizes));
  }
  return sizes;
}

/// A kernel that slides over the last dimensions of the first operand.
struct Sliding {
  Sliding(const OpCall& call, const Sizes& kernel)
      : sizes(like(call, 0)),
        stride(for_each_dim(call, "stride", kernel.size(), kernel)),
        padding(for_each_dim(call, "padding", kernel.size())),
        span(for_each_dim(call, "dilation", kernel.size(), {1})) {
    sizes.erase(sizes.begin(), sizes.end() - std::ssize(kernel));
    for (size_t d = 0; d < kernel.size(); ++d) span[d] = span[d] * (kernel[d] - 1) + 1;
  }

  /// With `overhangs`, a last window may pass the padding, if it starts before the input ends.
  [[nodiscard]] Sizes positions(bool overhangs) const {
    Sizes counts;
    for (size_t d = 0; d < sizes.size(); ++d) {
      const Expr room = sizes[d] + 2 * padding[d] - span[d];
      counts.push_back(
          overhangs ? min(ceildiv(room, stride[d]) + 1, ceildiv(sizes[d] + padding[d], stride[d]))
                    : floordiv(room, stride[d]) + 1);
    }
    return counts;
  }

  /// The sizes that have as many positions as these have elements.
  [[nodiscard]] Sizes covered(const Sizes& extra) const {
    Sizes lengths;
    for (size_t d = 0; d < sizes.size(); ++d)
      lengths.push_back((sizes[d] - 1) * stride[d] - 2 * padding[d] + span[d] + extra[d]);
    return lengths;
  }

  Sizes sizes, stride, padding, span;
};

Prediction convolution(const OpCall& call) {
  const Sizes weight = like(call, 1);
  const Sliding sliding(call, {weight.begin() + 2, weight.end()});
  const bool transposed = call.named("transposed").toBool();
  Sizes sizes = ending_in(
      call, transposed ? sliding.covered(for_each_dim(call, "output_padding", weight.size() - 2))
                       : sliding.positions(false));
  // Eager gives an input without channels a result without any.
  const Expr channels = transposed ? weight[1] * call.number_of(call.named("groups")) : weight[0];
  sizes[1] = call.facts.guard(eq(sizes[1], 0)) ? Expr(0) : channels;
  return {sizes};
}

Predict pooling(size_t dims) {
  return [dims](const OpCall& call) {
    const Sliding sliding(call, for_each_dim(call, "kernel_size", dims));
    return Prediction(2, ending_in(call, sliding.positions(call.named("ceil_mode").toBool())));
  };
}

Predict resized(size_t dims) {
  return [dims](const OpCall& call) -> Prediction {
    if (call.has(1)) return Prediction(2, ending_in(call, for_each_dim(call, "output_size", dims)));
    Sizes sizes = like(call, 0);
    const std::vector<double> factors = call.named("scale_factors").toDoubleVector();
    for (size_t d = 2; d < sizes.size(); ++d) {
      const double factor = factors[d - 2];
      sizes[d] = factor == std::floor(factor)
                     ? sizes[d] * static_cast<int64_t>(factor)
                     : float_op(shape::Kind::Floor, {sizes[d] * Expr::real(factor)});
    }
    return {sizes};
  };
}

Prediction padded(const OpCall& call) {
  Sizes sizes = like(call, 0);
  const Sizes amounts = call.numbers(1);
  for (size_t i = 0; i < amounts.size(); ++i) {
    Expr& size = sizes[sizes.size() - 1 - i / 2];
    size = size + amounts[i];
  }
  return {sizes};
}

Prediction top_k(const OpCall& call) {
  Sizes sizes = like(call, 0);
  if (!sizes.empty()) sizes[call.dim(2, sizes.size())] = call.number(1);
  return Prediction(2, sizes);
}

Prediction pointwise(const OpCall& call) {
  Sizes sizes;
  for (const c10::IValue& argument : call.arguments()) {
    aten::for_each_tensor(argument, [&](const at::Tensor& operand) {
      if (const Traced* traced = Traced::of(operand))
        sizes = call.facts.broadcast(sizes, traced->window().sizes);
    });
  }
  return Prediction(call.examples().size(), sizes);
}

std::unordered_map<std::string, Predict> predictions() {
  std::unordered_map<std::string, Predict> table;
  const auto add = [&](std::initializer_list<std::string> names, const Predict& predict) {
    for (const std::string& name : names) table[name] = predict;
  };
  using C = const OpCall&;
  add({"cumsum",
       "cumprod",
       "logcumsumexp",
       "roll",
       "bernoulli",
       "rand_like",
       "randn_like",
       "randint_like",
       "native_batch_norm",
       "cudnn_batch_norm",
       "_native_batch_norm_legit_no_training",
       "group_norm",
       "native_group_norm",
       "index_put",
       "index_add",
       "index_copy",
       "index_fill",
       "scatter",
       "scatter_add",
       "scatter_reduce",
       "masked_scatter",
       "_safe_softmax"},
      [](C c) { return Prediction{like(c, 0)}; });
  add({"sort", "cummax", "cummin", "native_dropout"},
      [](C c) { return Prediction(2, like(c, 0)); });
  add({"rand", "randn"}, [](C c) { return Prediction{c.numbers(0)}; });
  add({"scaled_dot_product_attention"},
      [](C c) { return Prediction{ending_in(c, {like(c, 2).back()})}; });
  add({"pliant::_torch_attention"},
      [](C c) { return Prediction{ending_in(c, {like(c, 2).back()}), Sizes{1}}; });
  add({"pliant::_torch_attention_backward"}, attention_gradients);
  add({"linear"}, [](C c) { return Prediction{ending_in(c, {like(c, 1).front()})}; });
  add({"addmm."}, [](C c) { return Prediction{Sizes{like(c, 1).front(), like(c, 2).back()}}; });
  add({"embedding_dense_backward"},
      [](C c) { return Prediction{Sizes{c.number(2), like(c, 0).back()}}; });
  add({"topk"}, top_k);
  add({"convolution"}, convolution);
  add({"constant_pad_nd"}, padded);
  for (const size_t dims : {1, 2, 3}) {
    const std::string d = std::to_string(dims) + "d";
    add({"max_pool" + d, "max_pool" + d + "_with_indices", "avg_pool" + d}, pooling(dims));
    add({"adaptive_avg_pool" + d, "_adaptive_avg_pool" + d, "adaptive_max_pool" + d,
         "upsample_nearest" + d, "_upsample_nearest_exact" + d},
        resized(dims));
    add({"reflection_pad" + d, "replication_pad" + d}, padded);
  }
  add({"upsample_linear1d"}, resized(1));
  add({"upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa",
       "_upsample_bicubic2d_aa"},
      resized(2));
  add({"upsample_trilinear3d"}, resized(3));
  return table;
}

}  // namespace

std::vector<std::optional<Sizes>> predict_sizes(const OpCall& call) {
  static const auto table = predictions();
  if (call.name() == "_to_copy" && call.example().device() != call.tensor(0).device())
    return {like(call, 0)};
  const auto ours = table.find(call.op.schema().name());
  const Predict* predict = ours != table.end() ? &ours->second : find_entry(table, call);
  if (predict == nullptr)
    return call.op.hasTag(at::Tag::pointwise) ? pointwise(call) : Prediction();
  Prediction prediction = (*predict)(call);
  // The call would raise, but a kernel that is given such a size may come before it.
  for (const Expr size : *prediction[0]) {
    if (size.hint() >= 0) call.facts.require(ge(size, 0), ir::Check::Kind::Branch);
  }
  return prediction;
}

}  // namespace pliant::capture
