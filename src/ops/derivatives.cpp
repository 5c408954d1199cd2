// The derivatives of the segment ops and of attention. A capture traces them, and a fallback runs
// them.
#include "ops/derivatives.h"

#include "ops/attention_formula.h"

namespace pliant::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using OptionalTensor = std::optional<Tensor>;

struct Cumsum : torch::autograd::Function<Cumsum> {
  static Tensor forward(AutogradContext* context, const Tensor& values, const Tensor& offsets,
                        bool backwards) {
    context->save_for_backward({offsets});
    context->saved_data["backwards"] = backwards;
    return call_below("pliant::_segment_cumsum", values, offsets, backwards)[0];
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    return {call("pliant::_segment_cumsum", gradients[0], context->get_saved_variables()[0],
                 !context->saved_data["backwards"].toBool())[0],
            {},
            {}};
  }
};

/// A token outside every row gets a zero gradient, which an infinite slope would turn into NaN.
struct MuteHoles : torch::autograd::Function<MuteHoles> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& inside) {
    context->save_for_backward({inside});
    return call_below("pliant::_mute_holes", x, inside)[0];
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensor& gradient = gradients[0];
    return {at::where(context->get_saved_variables()[0] | ~gradient.isnan(), gradient, 0), {}};
  }
};

struct SegmentMatmul : torch::autograd::Function<SegmentMatmul> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& offsets,
                        const Tensor& w) {
    context->save_for_backward({x, offsets, w});
    return call_below("pliant::_segment_matmul", x, offsets, w)[0];
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors in = context->get_saved_variables();
    return {call("pliant::_segment_matmul", gradients[0], in[1], in[2].mT())[0],
            {},
            call("pliant::_segment_outer", in[0], gradients[0], in[1])[0]};
  }
};

struct SegmentOuter : torch::autograd::Function<SegmentOuter> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const Tensor& offsets) {
    context->save_for_backward({a, b, offsets});
    return call_below("pliant::_segment_outer", a, b, offsets)[0];
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors in = context->get_saved_variables();
    return {call("pliant::_segment_matmul", in[1], in[2], gradients[0].mT())[0],
            call("pliant::_segment_matmul", in[0], in[2], gradients[0])[0],
            {}};
  }
};

struct SegmentAttention : torch::autograd::Function<SegmentAttention> {
  static Tensors forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                         const Tensor& v, const Tensor& q_offsets, const Tensor& k_offsets,
                         std::optional<double> scale, bool causal, double dropout,
                         const OptionalTensor& kept) {
    Tensors out = call_below("pliant::_segment_attention", q, k, v, q_offsets, k_offsets, scale,
                             causal, dropout, kept);
    context->save_for_backward(
        {q, k, v, out[0], out[1], q_offsets, k_offsets, kept.value_or(Tensor())});
    context->saved_data = {{"scale", scale}, {"causal", causal}, {"dropout", dropout}};
    context->mark_non_differentiable({out[1]});
    return out;
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors in = context->get_saved_variables();
    auto& options = context->saved_data;
    const auto formula = [&](const Tensors& qkv) {
      return attend_with_history(check_jagged_attention(
          qkv[0], qkv[1], qkv[2], in[5], in[6], options["scale"].toOptional<double>(),
          options["causal"].toBool(), options["dropout"].toDouble(), in[7]));
    };
    Tensors results =
        at::GradMode::is_enabled()
            ? differentiate(formula, {in[0], in[1], in[2]}, gradients[0])
            : call("pliant::_segment_attention_backward", gradients[0], in[0], in[1], in[2], in[3],
                   in[4], in[5], in[6], options["scale"], options["causal"], options["dropout"],
                   in[7].defined() ? OptionalTensor(in[7]) : std::nullopt);
    results.resize(9);
    return results;
  }
};

struct Attention : torch::autograd::Function<Attention> {
  static Tensors forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                         const Tensor& v, const OptionalTensor& mask, std::optional<double> scale,
                         bool causal) {
    Tensors out = call_below("pliant::_attention", q, k, v, mask, scale, causal);
    context->save_for_backward({q, k, v, mask.value_or(Tensor()), out[0], out[1]});
    context->saved_data = {{"scale", scale}, {"causal", causal}};
    context->mark_non_differentiable({out[1]});
    return out;
  }
  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const Tensors in = context->get_saved_variables();
    Tensors results = call("pliant::_attention_backward", gradients[0], in[0], in[1], in[2],
                           in[3].defined() ? OptionalTensor(in[3]) : std::nullopt, in[4], in[5],
                           context->saved_data["scale"], context->saved_data["causal"]);
    results.resize(6);
    return results;
  }
};

std::tuple<Tensor, Tensor> attend(const Tensor& q, const Tensor& k, const Tensor& v,
                                  const OptionalTensor& mask, std::optional<double> scale,
                                  bool causal) {
  const Tensors out = Attention::apply(q, k, v, mask, scale, causal);
  return {out[0], out[1]};
}

std::tuple<Tensor, Tensor> attend_by_row(const Tensor& q, const Tensor& k, const Tensor& v,
                                         const Tensor& q_offsets, const Tensor& k_offsets,
                                         std::optional<double> scale, bool causal, double dropout,
                                         const OptionalTensor& kept) {
  const Tensors out =
      SegmentAttention::apply(q, k, v, q_offsets, k_offsets, scale, causal, dropout, kept);
  return {out[0], out[1]};
}

}  // namespace

Tensors differentiate(const std::function<Tensor(const Tensors&)>& function, Tensors operands,
                      const Tensor& gradient) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for (Tensor& x : operands) x = x.requires_grad() ? x.view_as(x) : x.detach().requires_grad_();
  return torch::autograd::grad({function(operands)}, operands, {gradient}, true, true);
}

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(pliant, Autograd, m) {
  m.impl("_segment_cumsum", [](const Tensor& x, const Tensor& offsets, bool backwards) {
    return Cumsum::apply(x, offsets, backwards);
  });
  m.impl("_mute_holes",
         [](const Tensor& x, const Tensor& inside) { return MuteHoles::apply(x, inside); });
  m.impl("_segment_matmul", [](const Tensor& x, const Tensor& offsets, const Tensor& w) {
    return SegmentMatmul::apply(x, offsets, w);
  });
  m.impl("_segment_outer", [](const Tensor& a, const Tensor& b, const Tensor& offsets) {
    return SegmentOuter::apply(a, b, offsets);
  });
  m.impl("_segment_attention", attend_by_row);
  m.impl("_attention", attend);
}
// NOLINTEND

}  // namespace pliant::ops
