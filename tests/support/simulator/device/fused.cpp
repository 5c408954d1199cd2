// Kernels that CUDA has and the CPU lacks, or has in another form: dropout, efficient attention,
// norms and the cells of recurrent layers.
#include <ATen/OpMathType.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>

#include <cfloat>

#include "support/simulator/device/aliases.h"

namespace pliant::simulator {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Five = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

bool is_given(const Optional& tensor) { return tensor && tensor->defined(); }

/// In the type that CUDA computes in.
Tensor widened(const Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }

void check_device(const Tensor& tensor, c10::Device device) {
  TORCH_CHECK(tensor.device() == device,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              device, " and ", tensor.device(), "!");
}

// Dropout.

Two native_dropout(const Tensor& input, double p, std::optional<bool> is_training) {
  const InKernel in_kernel;
  if (!is_training.value_or(true) || input.numel() == 0)
    return {input.clone(), at::ones_like(input, at::kBool)};
  if (p == 1) return {at::zeros_like(input), at::zeros_like(input, at::kBool)};
  Aliases aliases(input.device());
  const Tensor x = aliases.on_host(input), mask = at::empty_like(x, at::kBool);
  mask.bernoulli_(1 - p, draw(input.device(), 4).on_host("dropout"));
  return {aliases.on_device(x.mul(mask).mul_(1 / (1 - p))), aliases.on_device(mask)};
}

// Efficient attention. Operands are [batch, head, position, feature].

/// Whether this many elements make a multiple of 16 bytes.
bool is_aligned(const Tensor& tensor, int64_t count) {
  return count * tensor.element_size() % 16 == 0;
}

bool suits_efficient_attention(const sdp::sdp_params& call) {
  constexpr std::array kTypes{at::kFloat, at::kHalf, at::kBFloat16};
  return sdp::has_only_dense_inputs(call) && sdp::check_tensor_shapes(call, false) &&
         sdp::check_tensor_dtype(call, kTypes, false) &&
         sdp::check_batch_size_and_num_heads_dense<false>(call, false) &&
         sdp::check_nonzero_sequence_lengths_dense(call, false) &&
         sdp::check_last_dim_stride_equals_1_dense<false>(call, false) &&
         call.query.size(3) == call.key.size(3) && is_aligned(call.query, call.query.size(3)) &&
         is_aligned(call.value, call.value.size(3));
}

int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Optional& mask, double p, bool is_causal, std::optional<double>,
                         bool is_grouped) {
  if (at::globalContext().userEnabledMemEfficientSDP() &&
      suits_efficient_attention({query, key, value, mask, p, is_causal, is_grouped}))
    return static_cast<int64_t>(at::SDPBackend::efficient_attention);
  TORCH_CHECK(at::globalContext().userEnabledMathSDP(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(at::SDPBackend::math);
}

/// What the forward and the backward share, on the host and in float32.
struct Attention {
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const Optional& bias,
            bool is_causal, std::optional<double> given_scale)
      : like(query), aliases(query.device()) {
    TORCH_CHECK(suits_efficient_attention({query, key, value, {}, 0, is_causal, false}),
                "efficient attention has no kernel for these operands");
    q = read(query), k = read(key), v = read(value);
    scale = given_scale.value_or(1 / std::sqrt(q.size(3)));
    scores = q.matmul(k.mT()).mul_(scale);
    if (is_given(bias)) {
      TORCH_CHECK(bias->dtype() == query.dtype() && bias->sizes() == scores.sizes(),
                  "attn_bias must have the query's dtype and the shape ", scores.sizes());
      TORCH_CHECK(bias->stride(3) == 1, "attn_bias must be contiguous in its last dimension");
      for (int d = 0; d < 3; ++d)
        TORCH_CHECK(bias->size(d) == 1 || is_aligned(*bias, bias->stride(d)),
                    "attn_bias is not correctly aligned");
      scores.add_(read(*bias));
    }
    if (is_causal) scores.add_(at::full({q.size(2), k.size(2)}, -INFINITY, q.options()).triu_(1));
  }

  Tensor read(const Tensor& tensor) {
    check_device(tensor, like.device());
    return aliases.on_host(tensor).to(at::kFloat);
  }

  /// CUDA lays results out by position, then head.
  Tensor result(const Tensor& x) {
    return aliases.on_device(at::empty_permuted(x.sizes(), {0, 2, 1, 3}, like.dtype()).copy_(x));
  }

  /// The factor of each weight.
  Tensor dropout(double p, Draw from) const {
    const Tensor kept = at::ones_like(scores);
    return p == 0 ? kept
                  : kept.bernoulli_(1 - p, from.on_host("attention")).div_(p < 1 ? 1 - p : 1);
  }

  const InKernel in_kernel;
  Tensor like;
  Aliases aliases;
  Tensor q, k, v, scores;
  double scale;
};

int64_t padding(int64_t size, int64_t unit) { return (unit - size % unit) % unit; }

Four efficient_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Optional& bias, bool keeps_logsumexp, double p, bool is_causal,
                         std::optional<double> scale) {
  Attention a(query, key, value, bias, is_causal, scale);
  const Draw from = p == 0 ? Draw() : draw(query.device(), a.scores.numel());
  Tensor logsumexp = a.scores.logsumexp(3);
  logsumexp.masked_fill_(logsumexp.isneginf(), 0);  // a row that sees nothing gives zeros
  const Tensor weights = (a.scores - logsumexp.unsqueeze(3)).exp_().mul_(a.dropout(p, from));
  logsumexp = keeps_logsumexp
                  ? at::constant_pad_nd(logsumexp, {0, padding(query.size(2), 32)}, INFINITY)
                  : logsumexp.new_empty({query.size(0), query.size(1), 0});
  // The seed and offset stay on the host.
  return {a.result(weights.matmul(a.v)), a.aliases.on_device(logsumexp),
          at::scalar_tensor(static_cast<int64_t>(from.seed), at::kLong),
          at::scalar_tensor(static_cast<int64_t>(from.offset), at::kLong)};
}

Four efficient_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                  const Tensor& value, const Tensor& bias, const Tensor& out,
                                  const Tensor& logsumexp, const Tensor& seed, const Tensor& offset,
                                  double p, std::array<bool, 4> is_wanted, bool is_causal,
                                  std::optional<double> scale) {
  if (!grad.defined()) return {};
  Attention a(query, key, value, bias, is_causal, scale);
  const int64_t queries = query.size(2), keys = key.size(2);
  TORCH_CHECK(
      logsumexp.dtype() == at::kFloat && logsumexp.size(2) == queries + padding(queries, 32),
      "LSE is not correctly aligned");
  Draw from{};
  if (p != 0) {
    TORCH_CHECK(seed.is_cpu() && offset.is_cpu(), "the seed and offset must be on the host");
    from = {static_cast<uint64_t>(seed.item<int64_t>()),
            static_cast<uint64_t>(offset.item<int64_t>())};
  }
  const Tensor g = a.read(grad), kept = a.dropout(p, from);
  const Tensor weights = (a.scores - a.read(logsumexp).narrow(2, 0, queries).unsqueeze(3)).exp_();
  const Tensor to_scores = weights * (g.matmul(a.v.mT()) * kept - (g * a.read(out)).sum(3, true));
  Tensor to_bias;
  if (bias.defined() && is_wanted[3]) {
    const Tensor padded = at::constant_pad_nd(to_scores, {0, padding(keys, 16)});
    to_bias = a.aliases.on_device(padded.to(bias.dtype()).narrow(3, 0, keys));
  }
  return {a.result(to_scores.matmul(a.k).mul_(a.scale)),
          a.result(to_scores.mT().matmul(a.q).mul_(a.scale)),
          a.result((weights * kept).mT().matmul(g)), to_bias};
}

// Layer norm. Unlike the CPU's, it takes no mixed types, and its statistics are never halves.

struct LayerNorm {
  explicit LayerNorm(const Tensor& input) : like(input), aliases(input.device()) {}

  Tensor read(const Optional& tensor, bool is_statistic = false) {
    if (!is_given(tensor)) return {};
    check_device(*tensor, like.device());
    const at::ScalarType type =
        is_statistic ? at::toOpMathType(like.scalar_type()) : like.scalar_type();
    TORCH_CHECK(tensor->dtype() == type, "expected scalar type ", type, " but found ",
                tensor->scalar_type());
    return widened(aliases.on_host(*tensor));
  }

  Tensor result(const Tensor& x) { return x.defined() ? aliases.on_device(x.to(like.dtype())) : x; }

  const InKernel in_kernel;
  Tensor like;
  Aliases aliases;
};

Three layer_norm(const Tensor& input, at::IntArrayRef shape, const Optional& weight,
                 const Optional& bias, double epsilon) {
  LayerNorm n(input);
  const auto [y, mean, rstd] =
      at::native_layer_norm(n.read(input), shape, n.read(weight), n.read(bias), epsilon);
  return {n.result(y), n.aliases.on_device(mean), n.aliases.on_device(rstd)};
}

Three layer_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef shape,
                          const Tensor& mean, const Tensor& rstd, const Optional& weight,
                          const Optional& bias, std::array<bool, 3> is_wanted) {
  LayerNorm n(input);
  const auto [to_input, to_weight, to_bias] =
      at::native_layer_norm_backward(n.read(grad), n.read(input), shape, n.read(mean, true),
                                     n.read(rstd, true), n.read(weight), n.read(bias), is_wanted);
  return {n.result(to_input), n.result(to_weight), n.result(to_bias)};
}

// RMS norm.

Dims last_dims(size_t count) {
  Dims dims(count);
  std::iota(dims.begin(), dims.end(), -static_cast<int64_t>(count));
  return dims;
}

Two rms_norm(const Tensor& input, at::IntArrayRef shape, const Optional& weight,
             std::optional<double> epsilon) {
  const InKernel in_kernel;
  const Tensor x = widened(input).contiguous();
  const double least = x.dtype() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  const Tensor rstd =
      (x * x).mean(last_dims(shape.size()), true).add_(epsilon.value_or(least)).rsqrt_();
  return {(is_given(weight) ? x * rstd * *weight : x * rstd).to(input.dtype()), rstd};
}

Two rms_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef shape,
                      const Tensor& rstd, const Optional& weight, std::array<bool, 2> is_wanted) {
  const InKernel in_kernel;
  const Tensor y = widened(input).contiguous() * rstd, g = widened(grad).contiguous();
  const Tensor to_y = is_given(weight) ? g * *weight : g;
  const Tensor to_x = (to_y - y * (to_y * y).mean(last_dims(shape.size()), true)) * rstd;
  return {is_wanted[0] ? to_x.to(input.dtype()) : Tensor(),
          is_wanted[1] ? (g * y).sum_to_size(shape).to(weight->dtype()) : Tensor()};
}

// Recurrent cells. Gates lie side by side in each row, and so does what the backward needs.

Tensor with_bias(const Tensor& gates, const Optional& bias) {
  return is_given(bias) ? gates + *bias : gates;
}

Three lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx,
                const Optional& input_bias, const Optional& hidden_bias) {
  const InKernel in_kernel;
  const Tensors gates =
      (with_bias(input_gates, input_bias) + with_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor in = gates[0].sigmoid(), forget = gates[1].sigmoid(), cell = gates[2].tanh();
  const Tensor out = gates[3].sigmoid(), cy = forget * cx + in * cell;
  return {out * cy.tanh(), cy, at::cat({in, forget, cell, out}, 1)};
}

Three lstm_cell_backward(const Optional& to_hy, const Optional& to_cy, const Tensor& cx,
                         const Tensor& cy, const Tensor& saved, bool has_bias) {
  if (!is_given(to_hy) && !is_given(to_cy)) return {};
  const InKernel in_kernel;
  const Tensors gates = saved.chunk(4, 1);
  const Tensor &in = gates[0], &forget = gates[1], &cell = gates[2], &out = gates[3];
  const Tensor h = is_given(to_hy) ? *to_hy : at::zeros_like(cy);
  const Tensor c = with_bias(at::tanh_backward(h * out, cy.tanh()), to_cy);
  const Tensor to_gates =
      at::cat({at::sigmoid_backward(c * cell, in), at::sigmoid_backward(c * cx, forget),
               at::tanh_backward(c * in, cell), at::sigmoid_backward(h * cy.tanh(), out)},
              1);
  return {to_gates, c * forget, has_bias ? to_gates.sum(0) : Tensor()};
}

Two gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
             const Optional& input_bias, const Optional& hidden_bias) {
  const InKernel in_kernel;
  const Tensors x = with_bias(input_gates, input_bias).chunk(3, 1);
  const Tensors h = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor reset = (x[0] + h[0]).sigmoid(), update = (x[1] + h[1]).sigmoid();
  const Tensor fresh = (x[2] + reset * h[2]).tanh();
  return {fresh + update * (hx - fresh), at::cat({reset, update, fresh, hx, h[2]}, 1)};
}

Five gru_cell_backward(const Tensor& grad, const Tensor& saved, bool has_bias) {
  const InKernel in_kernel;
  const Tensors parts = saved.chunk(5, 1);
  const Tensor &reset = parts[0], &update = parts[1], &fresh = parts[2], &hx = parts[3];
  const Tensor to_fresh = at::tanh_backward(grad * (1 - update), fresh);
  const Tensor to_reset = at::sigmoid_backward(to_fresh * parts[4], reset);
  const Tensor to_update = at::sigmoid_backward(grad * (hx - fresh), update);
  const Tensor to_x = at::cat({to_reset, to_update, to_fresh}, 1);
  const Tensor to_h = at::cat({to_reset, to_update, to_fresh * reset}, 1);
  return {to_x, to_h, grad * update, has_bias ? to_x.sum(0) : Tensor(),
          has_bias ? to_h.sum(0) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  library.impl("_fused_sdp_choice", choose_attention);
  library.impl("_scaled_dot_product_efficient_attention", efficient_attention);
  library.impl("_scaled_dot_product_efficient_attention_backward", efficient_attention_backward);
  library.impl("native_dropout", native_dropout);
  library.impl("native_layer_norm", layer_norm);
  library.impl("native_layer_norm_backward", layer_norm_backward);
  library.impl("_fused_rms_norm", rms_norm);
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  library.impl("_thnn_fused_gru_cell", gru_cell);
  library.impl("_thnn_fused_gru_cell_backward", gru_cell_backward);
}

}  // namespace pliant::simulator
