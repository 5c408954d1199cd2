// Dense attention with a gradient, by whichever kernel torch picks as it runs. The forward runs
// under autograd, and the graph that this makes travels to the backward in a tensor of one byte. So
// nothing runs twice, dropout draws as in eager, and a capture sees none of the questions that the
// choice asks about sizes.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "aten/tensors.h"
#include "ops/derivatives.h"

namespace pliant::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using OptionalTensor = std::optional<Tensor>;

constexpr size_t kOperands = 4;  // the query, the key, the value and the mask

struct Options {
  double dropout;
  bool causal;
  std::optional<double> scale;
  bool grouped;
};

Tensor attend(const Tensors& in, const Options& options) {
  const OptionalTensor mask = in[3].defined() ? OptionalTensor(in[3]) : std::nullopt;
  return at::scaled_dot_product_attention(in[0], in[1], in[2], mask, options.dropout,
                                          options.causal, options.scale, options.grouped);
}

struct History {
  Tensors leaves;
  Tensor out;
  uint8_t byte = 0;

  static void destroy(void* history) { delete static_cast<History*>(history); }
};

/// A plan runs below autograd. This leads back above it.
class UnderAutograd {
 public:
  UnderAutograd() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }

 private:
  c10::InferenceMode outside_{false};  // which turns gradients on, and restores autograd's state
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const OptionalTensor& mask, double dropout, bool causal,
                                   std::optional<double> scale, bool grouped,
                                   std::array<bool, kOperands> wanted) {
  const UnderAutograd under;
  auto history = std::make_unique<History>(History{{q, k, v, mask.value_or(Tensor())}});
  for (size_t i = 0; i < kOperands; ++i) {
    Tensor& leaf = history->leaves[i];
    if (leaf.defined()) leaf = aten::alias_of(leaf);
    if (wanted[i]) leaf.requires_grad_();
  }
  history->out = attend(history->leaves, {dropout, causal, scale, grouped});
  const Tensor out = aten::alias_of(history->out);
  void* const byte = &history->byte;
  return {out, at::for_blob(byte, {1})
                   .context(history.release(), History::destroy)
                   .options(at::kByte)
                   .make_tensor()};
}

/// It takes the operands and the result only so that a plan keeps them as they are until now.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& carrier,
                                                    at::TensorList /*kept*/) {
  const auto* history = carrier.storage().data_ptr().cast_context<History>(History::destroy);
  TORCH_CHECK(history != nullptr, "pliant: the history of an attention has been lost");
  const UnderAutograd under;
  Tensors leaves;
  std::ranges::copy_if(history->leaves, std::back_inserter(leaves),
                       [](const Tensor& x) { return x.defined() && x.requires_grad(); });
  Tensors found(leaves.size());
  if (history->out.requires_grad())
    found = torch::autograd::grad({history->out}, leaves, {grad}, true, false, true);
  Tensors results(kOperands);
  for (size_t i = 0, next = 0; i < kOperands && next < leaves.size(); ++i) {
    if (!history->leaves[i].is_same(leaves[next])) continue;
    const Tensor& gradient = found[next++];
    results[i] = gradient.defined() ? gradient : at::zeros_like(history->leaves[i]);
    if (!results[i].is_non_overlapping_and_dense()) results[i] = results[i].contiguous();
  }
  return {results[0], results[1], results[2], results[3]};
}

struct TorchAttention : torch::autograd::Function<TorchAttention> {
  static Tensors forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                         const Tensor& v, const OptionalTensor& mask, const Options& options,
                         std::array<bool, kOperands> wanted) {
    Tensors out = call_below("pliant::_torch_attention", q, k, v, mask, options.dropout,
                             options.causal, options.scale, options.grouped, wanted);
    context->save_for_backward({q, k, v, mask.value_or(Tensor()), out[0], out[1]});
    context->saved_data = {{"dropout", options.dropout},
                           {"causal", options.causal},
                           {"scale", options.scale},
                           {"grouped", options.grouped}};
    context->mark_non_differentiable({out[1]});
    return out;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    Tensors saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const Options options{data["dropout"].toDouble(), data["causal"].toBool(),
                          data["scale"].toOptional<double>(), data["grouped"].toBool()};
    Tensors results;
    if (at::GradMode::is_enabled() && options.dropout == 0) {
      // The history that the forward has kept leads to leaves of its own, so this makes another.
      const size_t count =
          saved[3].defined() && saved[3].requires_grad() ? kOperands : kOperands - 1;
      const auto again = [&](Tensors in) {
        in.resize(kOperands, saved[3]);
        return attend(in, options);
      };
      results = differentiate(again, {saved.begin(), saved.begin() + count}, gradients[0]);
    } else {
      const Tensor carrier = saved.back();
      saved.pop_back();
      std::erase_if(saved, [](const Tensor& x) { return !x.defined(); });
      results = call("pliant::_torch_attention_backward", gradients[0], carrier, saved);
    }
    results.resize(kOperands + 2);
    return results;
  }
};

std::tuple<Tensor, Tensor> with_history(const Tensor& q, const Tensor& k, const Tensor& v,
                                        const OptionalTensor& mask, double dropout, bool causal,
                                        std::optional<double> scale, bool grouped,
                                        std::array<bool, kOperands> wanted) {
  const Tensors out =
      TorchAttention::apply(q, k, v, mask, Options{dropout, causal, scale, grouped}, wanted);
  return {out[0], out[1]};
}

}  // namespace

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(pliant, CompositeExplicitAutograd, m) {
  m.impl("_torch_attention", forward);
  m.impl("_torch_attention_backward", backward);
}

TORCH_LIBRARY_IMPL(pliant, Autograd, m) {
  m.impl("_torch_attention", with_history);
  m.impl("_torch_attention_backward", torch::autograd::autogradNotImplementedFallback());
}
// NOLINTEND

}  // namespace pliant::ops
