// Scaled dot-product attention: on the CPU, by our own kernel where eager would use its fused one.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "capture/autograd/derivative.h"
#include "capture/handlers/handlers.h"

namespace pliant::capture {
namespace {

enum Argument : uint8_t { kQuery, kKey, kValue, kMask, kDropout, kCausal, kScale, kGrouped };

/// Whether eager would use its fused kernel at every size, as ours can.
bool suits_fused_kernel(OpCall& call) {
  const DType dtype = call.value(kQuery).dtype();
  if (math_type(dtype) != DType::F32 || (is_half(dtype) && call.is_symbolic(kScale))) return false;
  for (const size_t i : {kQuery, kKey, kValue}) {
    const Val x = call.value(i);
    if (x.dtype() != dtype || x.rank() != 4 || call.builder.layout(x).strides.back() != 1)
      return false;
  }
  if (call.has(kMask)) {
    const Val mask = call.value(kMask);
    if ((mask.dtype() != DType::Bool && mask.dtype() != DType::F32 && mask.dtype() != dtype) ||
        (mask.rank() != 2 && mask.rank() != 4) || call[kCausal].toBool())
      return false;
  }
  const Sizes q = call.value(kQuery).sizes();
  const Sizes k = call.value(kKey).sizes();
  const Expr heads_fit = call[kGrouped].toBool() ? eq(mod(q[1], k[1]), 0) : eq(q[1], k[1]);
  Expr fits = eq(q[0], k[0]) && eq(q[3], k[3]) && gt(k[1], 0) && gt(k[3], 0) && heads_fit;
  const Sizes v = call.value(kValue).sizes();
  for (size_t d = 0; d < 4; ++d) fits = fits && eq(k[d], v[d]);
  // With no keys, eager gives contiguous zeros.
  if (call.builder.order(call.value(kQuery)) != ir::contiguous_order(4))
    fits = fits && (gt(k[2], 0) || eq(product(q), 0));
  // Sizes of operands from different sources agree but for broadcasting, which is rare here.
  return call.facts.guard(fits);
}

at::Tensor fused(OpCall& call) {
  Stack stack = {call[kQuery], call[kKey], call[kValue], call[kMask], call[kScale], call[kCausal]};
  if (call.is_symbolic(kScale)) {
    stack[0] = call.tensor(kQuery).mul(call[kScale].toScalar());
    stack[4] = 1.0;
  }
  // Eager saves a mask of floats that it makes from this one.
  if (call.has(kMask) && call.value(kMask).dtype() == DType::Bool &&
      std::ranges::any_of(std::array{kQuery, kKey, kValue},
                          [&](size_t i) { return needs_gradient(call.tensor(i)); }))
    stack[3] = saved_copy(call.tensor(kMask));
  c10::Dispatcher::singleton().findSchemaOrThrow("pliant::_attention", "").callBoxed(stack);
  return stack[0].toTensor();
}

/// The op is kept whole, and picks its back end when a plan runs it.
Stack attention_on_gpu(OpCall& call) {
  // By then a `sdpa_kernel` inside the program has ended.
  if (aten::Mode::current().attention != call.recorder.thread_state().attention_on_entry())
    throw Decline();
  Stack stack = call.arguments();
  std::array<bool, kMask + 1> wanted{};
  for (size_t i = 0; i <= kMask; ++i) wanted[i] = call.has(i) && needs_gradient(call.tensor(i));
  if (std::ranges::count(wanted, true) == 0) return library_call(call);
  // No fused kernel takes it. The formula saves other tensors, and so allows other writes.
  if (call.value(kQuery).dtype() == DType::F64) {
    if (call[kDropout].toDouble() != 0) throw Decline();
    return library_call(call);
  }
  if (call.has(kMask) && call.value(kMask).dtype() == DType::Bool)
    stack[kMask] = saved_copy(call.tensor(kMask));
  if (call.is_symbolic(kScale))
    stack[kScale] = call[kScale].toSymFloat().guard_float(__FILE__, __LINE__);
  stack.emplace_back(wanted);
  c10::Dispatcher::singleton().findSchemaOrThrow("pliant::_torch_attention", "").callBoxed(stack);
  return {stack[0]};
}

Stack attention(OpCall& call) {
  if (call.device() == ir::Device::Gpu) return attention_on_gpu(call);
  // Kept whole, the op would pick its back end when a plan runs it. By then the operands need no
  // gradients, and a `sdpa_kernel` inside the program has ended. It would also draw another mask
  // when it is run again for its derivative.
  const at::Context& settings = at::globalContext();
  if (!settings.userEnabledFlashSDP() || call[kDropout].toDouble() != 0 ||
      (call.has(kMask) && call.tensor(kMask).requires_grad()))
    throw Decline();
  // The result has the query's order of dimensions. Ours has the tokens outside the heads.
  const ir::Order order = call.builder.order(call.value(kQuery));
  const bool is_contiguous = order == ir::contiguous_order(4);
  if ((is_contiguous || order == ir::Order{0, 2, 1, 3}) && suits_fused_kernel(call))
    return {is_contiguous ? fused(call).clone(at::MemoryFormat::Contiguous) : fused(call)};
  if (!settings.userEnabledMathSDP()) throw Decline();
  return library_call(call);
}

/// Eager adds the mask to the scores in place, so it may not broadcast them. For a tensor subclass,
/// torch adds it out of place.
Stack math_attention(OpCall& call) {
  if (!call.has(kMask) || call.tensor(kQuery).dim() < 2 || call.tensor(kKey).dim() < 2)
    throw Decline();
  const Sizes query = call.value(kQuery).sizes();
  Sizes key = call.value(kKey).sizes();
  const Expr keys = key.end()[-2];
  if (call.named("enable_gqa").toBool() && key.size() > 2) key.end()[-3] = 1;
  try {
    Sizes scores =
        call.facts.broadcast({query.begin(), query.end() - 2}, {key.begin(), key.end() - 2});
    scores.insert(scores.end(), {query.end()[-2], keys});
    call.facts.require_broadcasts_to(call.value(kMask).sizes(), scores);
  } catch (const Decline&) {
    call.run_example();  // which raises
  }
  throw Decline();
}

}  // namespace

void add_attention_handlers(Handlers& handlers) {
  handlers.pure["scaled_dot_product_attention"] = attention;
  handlers.pure["_scaled_dot_product_attention_math"] = math_attention;
}

// Eager's fused kernel has no second derivative either.
// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(pliant, Autograd, m) {
  m.impl("_attention_backward", torch::autograd::autogradNotImplementedFallback());
}
// NOLINTEND

}  // namespace pliant::capture
