// Ops that are written here in terms of others, or kept as one library call.
#include <ATen/cpu/Utils.h>

#include "aten/devices.h"
#include "capture/autograd/derivative.h"
#include "capture/handlers/handlers.h"
#include "capture/handlers/matmul.h"
#include "capture/rules/convolution.h"
#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

/// Torch's own passes over an empty tensor. The mask goes through bool, to be saved as that.
Stack dropout(OpCall& call) {
  const Expr rate = call.number(1);
  const at::Tensor& x = call.tensor(0);
  call.facts.require(ge(rate, 0) && le(rate, 1));
  if (!call[2].toBool() || call.facts.guard(eq(rate, 0))) return {x};
  if (call.facts.guard(eq(rate, 1)) || !x.is_floating_point()) throw Decline();
  if (!x.is_cpu() && !call.is_in_place()) {  // one kernel, which draws in a way of its own
    call.facts.guard(eq(rate, Expr::real(rate.real_hint())));
    return {std::get<0>(at::native_dropout(x, rate.real_hint(), true))};
  }
  const Expr kept = 1 - rate;
  at::Tensor mask = at::empty_like(x);
  const SymbolicArgument probability("aten::bernoulli_", 1, kept);
  mask.bernoulli_(kept.real_hint());
  const at::Tensor factors =
      mask.to(at::kBool).to(x.scalar_type()).div(to_argument(call.recorder, kept).toScalar());
  return {call.is_in_place() ? x.mul_(factors) : x * factors};
}

/// Autograd's kernel would fix the probability.
Stack bernoulli(OpCall& call) {
  if (!call.is_symbolic(1) || needs_gradient(call.tensor(0))) throw Decline();
  return record_op(call);
}

/// Torch's own would fix the value.
Stack pad(OpCall& call) {
  if (!call.is_symbolic(3) || call[2].toStringView() != "constant") throw Decline();
  return {at::constant_pad_nd_symint(call.tensor(0), call.recorder.sym_ints(call.numbers(1)),
                                     call[3].toScalar())};
}

/// Eager takes a negative index, but raises for it when it differentiates by the value. A backward
/// checks no index, so such a call is left to eager.
Stack index_fill(OpCall& call) {
  if (!needs_gradient(call.tensor(3))) throw Decline();
  if (call.device() == ir::Device::Gpu)
    throw Refusal("on a GPU, index_fill is given a value that requires a gradient");
  call.builder.fail_if_any(call.value(2) < 0);
  throw Decline();
}

/// A GPU has one kernel for it, whose backward needs sizes that are plain numbers. Its parts fuse.
Stack rms_norm(OpCall& call) {
  if (call.device() == ir::Device::Cpu) throw Decline();
  Stack stack = call.arguments();
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  return stack;
}

/// Torch's own asks whether the batch is empty. It would also fix the momentum, which is new in
/// each call of a cumulative average.
Stack batch_norm(OpCall& call) {
  enum : uint8_t { kMean = 3, kVariance, kTraining, kMomentum };
  if (!call[kTraining].toBool() && call.device() == ir::Device::Cpu &&
      call.value(0).dtype() == DType::F32 &&
      std::ranges::none_of(aten::tensors_in(call.arguments()), needs_gradient)) {
    call.run_example();
    record_batch_norm(call);
    return call.results();
  }
  if (!call.is_symbolic(kMomentum) || !call.has(kMean) || !call.has(kVariance) ||
      !call[kTraining].toBool() || call.facts.guard(eq(product(call.value(0).sizes()), 0)))
    throw Decline();
  Stack stack = call.arguments();
  const std::array batch = {at::zeros_like(call.tensor(kMean)),
                            at::zeros_like(call.tensor(kVariance))};
  stack[kMean] = batch[0];
  stack[kVariance] = batch[1];
  stack[kMomentum] = 1.0;
  call.op.callBoxed(stack);
  for (size_t i = 0; i < batch.size(); ++i)  // eager does not count these writes in the version
    call.tensor(kMean + i).variable_data().lerp_(batch[i], call[kMomentum].toScalar());
  return stack;
}

/// Under torch.func.jvp. The transform keeps the tangents on its own wrappers.
Stack primal(OpCall& call) {
  if (!call.recorder.thread_state().has_dual_level())
    throw Refusal("it uses forward-mode gradients other than by torch.func");
  return {call.tensor(0).alias()};
}

using IndexList = c10::List<std::optional<at::Tensor>>;

bool is_mask(const std::optional<at::Tensor>& index) {
  return index && index->defined() && index->scalar_type() == at::kBool && index->dim() > 0;
}

/// A mask does not broadcast: it has the sizes of the dimensions that it indexes.
void require_fits(OpCall& call, const at::Tensor& mask, size_t first) {
  const Sizes sizes = call.value(0).sizes();
  const Sizes own = call.recorder.sizes_of(mask);
  if (first + own.size() > sizes.size()) throw Decline();
  for (size_t d = 0; d < own.size(); ++d) call.facts.require(eq(own[d], sizes[first + d]));
}

/// Replaces each mask by the positions of its true elements. Those are found once for each mask, so
/// that all that it selects has one size.
IndexList without_masks(OpCall& call) {
  const std::vector<std::optional<at::Tensor>> indices = call[1].toOptionalTensorVector();
  if (std::ranges::none_of(indices, is_mask)) throw Decline();
  IndexList list;
  for (const std::optional<at::Tensor>& index : indices) {
    if (!is_mask(index)) {
      list.push_back(index);
      continue;
    }
    require_fits(call, *index, list.size());
    at::Tensor& positions = call.recorder.true_positions[Traced::of(*index)->read().id];
    if (!positions.defined()) positions = index->nonzero();
    for (int64_t d = 0; d < index->dim(); ++d) list.push_back(positions.select(1, d));
  }
  return list;
}

Stack index_put(OpCall& call) {
  const at::Tensor& x = call.tensor(0);
  const at::Tensor& value = call.tensor(2);
  const std::vector<std::optional<at::Tensor>> indices = call[1].toOptionalTensorVector();
  // Eager converts one number that goes through one mask, and raises for anything else.
  if (value.scalar_type() != x.scalar_type()) throw Decline();
  if (call.is_in_place() && indices.size() == 1 && is_mask(indices[0]) && value.dim() == 0 &&
      !call[3].toBool() && indices[0]->device() == x.device()) {
    at::Tensor mask = *indices[0];
    require_fits(call, mask, 0);
    while (mask.dim() < x.dim()) mask = mask.unsqueeze(-1);
    return {x.masked_fill_(mask, value)};
  }
  const IndexList list = without_masks(call);
  return {call.is_in_place() ? x.index_put_(list, value, call[3].toBool())
                             : x.index_put(list, value, call[3].toBool())};
}

/// Torch's own asks whether there is one count for all.
Stack repeat_interleave(OpCall& call) {
  const at::Tensor x = call.has(2) ? call.tensor(0) : call.tensor(0).flatten();
  if (x.dim() == 0 || call.tensor(1).dim() > 1) throw Decline();
  const int64_t dim = call.has(2) ? call.dim(2, x.dim()) : 0;
  const at::Tensor counts = call.tensor(1).expand_symint({x.sym_size(dim)});
  return {
      x.index_select(dim, at::repeat_interleave_symint(counts, call[3].toOptional<c10::SymInt>()))};
}

/// A gradient that torch knows to be zero is a tensor of a special kind, with no memory.
Stack zero_tensor(OpCall& call) {
  return {at::zeros_symint(call.recorder.sym_ints(call.numbers(0)),
                           at::TensorOptions()
                               .dtype(call[1].toOptional<at::ScalarType>())
                               .device(call[3].toOptional<c10::Device>()))};
}

Stack product_with_bias(OpCall& call, const at::Tensor& a, const at::Tensor& b, size_t bias) {
  const at::Tensor& added = call.tensor(bias);
  if (added.scalar_type() != a.scalar_type()) return library_call(call);
  if (!is_half(call.value(bias).dtype())) return {matmul_add(call.recorder, a, b, added)};
  // The bias must be added before the product is rounded. Only torch can do that with AMX.
  const bool is_ours =
      call.device() == ir::Device::Cpu && b.scalar_type() == a.scalar_type() &&
      (a.scalar_type() == at::kHalf || !at::cpu::init_amx()) && added.dim() == 1 &&
      call.facts.guard(eq(call.value(bias).sizes()[0], call.recorder.sizes_of(b)[1]));
  return is_ours ? Stack{matmul_add_in_float(call.recorder, a, b, added)} : library_call(call);
}

Stack int_mm(OpCall& call) {
  const at::Tensor& a = call.tensor(0);
  const at::Tensor& b = call.tensor(1);
  if (call.device() != ir::Device::Cpu || a.dim() != 2 || b.dim() != 2) throw Decline();
  // Which dtypes it takes is up to the release of torch.
  run_for_real(call.recorder, [&] {
    at::_int_mm(at::zeros({1, 1}, a.scalar_type()), at::zeros({1, 1}, b.scalar_type()));
  });
  return {integer_matmul(call.recorder, a, b)};
}

Stack max_pool2d(OpCall& call) {
  if (needs_gradient(call.tensor(0))) throw Decline();
  call.run_example();
  record_max_pool(call);
  return call.results();
}

Stack linear(OpCall& call) {
  if (call.tensor(0).dim() == 0) throw Decline();
  // Eager may add the bias in place, which torch does not do for a tensor subclass.
  if (call.has(2) && (call.tensor(1).dim() != 2 || call.tensor(2).dim() > 1))
    return library_call(call);
  if (call.tensor(1).dim() != 2) throw Decline();
  if (!call.has(2)) return {matmul(call.recorder, call.tensor(0), call.tensor(1).t())};
  // Kept whole, it would have to run again for its derivative.
  if (call.device() == ir::Device::Gpu && is_half(call.value(2).dtype()) &&
      call.tensor(2).dim() == 1)
    return {folded_addmm(call.recorder, call.tensor(0), call.tensor(1).t(), call.tensor(2))};
  return product_with_bias(call, call.tensor(0), call.tensor(1).t(), 2);
}

Stack addmm(OpCall& call) {
  if (to_float(call.number(3)) != Expr::real(1) || to_float(call.number(4)) != Expr::real(1))
    return library_call(call);
  if (call.tensor(1).dim() != 2 || call.tensor(2).dim() != 2) throw Decline();
  return product_with_bias(call, call.tensor(1), call.tensor(2), 0);
}

/// A product whose operands must have these ranks, or any rank but 0 for -1.
Handler product_of(int64_t left, int64_t right) {
  return [=](OpCall& call) -> Stack {
    const at::Tensor& a = call.tensor(0);
    const at::Tensor& b = call.tensor(1);
    if (left < 0 ? a.dim() == 0 || b.dim() == 0 : a.dim() != left || b.dim() != right)
      throw Decline();
    if (left == 3) call.facts.require(eq(call.value(0).sizes()[0], call.value(1).sizes()[0]));
    return {matmul(call.recorder, a, b)};
  };
}

Stack recurrent(OpCall& call) {
  if (call.named("dropout").toDouble() > 0 && call.named("train").toBool()) throw Decline();
  return library_call(call);
}

/// A GPU's autocast widens the op that this one leads to.
Stack upsample(OpCall& call) {
  const at::Tensor& x = call.tensor(0);
  if (x.is_cpu() || !is_half(call.value(0).dtype()) || !aten::autocast_of(ir::Device::Gpu).is_on)
    return uncast_library_call(call);
  Stack stack = call.arguments();
  stack[0] = x.to(at::kFloat);
  call.op.callBoxed(stack);
  return stack;
}

Stack einsum(OpCall& call) {
  if (call[1].toListRef().size() < 2) throw Decline();  // it may be a view
  return library_call(call);
}

Stack is_nonzero(OpCall& call) {
  call.facts.require(eq(product(call.value(0).sizes()), 1));
  return {
      (call.tensor(0).scalar_type() == at::kBool ? call.tensor(0) : call.tensor(0).ne(0)).item()};
}

Stack equal(OpCall& call) {
  const Sizes sizes = call.value(0).sizes();
  const bool same_sizes = call.facts.guard_equal(sizes, call.value(1).sizes());
  return {same_sizes && call.tensor(0).eq(call.tensor(1)).all().item<bool>()};
}

Stack allclose(OpCall& call) {
  return {at::isclose(call.tensor(0), call.tensor(1), call[2].toDouble(), call[3].toDouble(),
                      call[4].toBool())
              .all()
              .item<bool>()};
}

}  // namespace

void add_composite_handlers(Handlers& handlers) {
  auto& table = handlers.pure;
  table["dropout"] = handlers.in_place["dropout"] = dropout;
  handlers.in_place["bernoulli.float"] = bernoulli;
  table["pad"] = pad;
  table["index_fill.int_Tensor"] = handlers.in_place["index_fill.int_Tensor"] = index_fill;
  table["index.Tensor"] = [](OpCall& call) -> Stack {
    return {call.tensor(0).index(without_masks(call))};
  };
  table["index_put"] = handlers.in_place["index_put"] = index_put;
  table["_efficientzerotensor"] = zero_tensor;
  table["repeat_interleave.self_Tensor"] = repeat_interleave;
  table["_fused_rms_norm"] = rms_norm;
  table["linear"] = linear;
  table["addmm."] = addmm;
  table["matmul"] = product_of(-1, -1);
  table["mm."] = product_of(2, 2);
  table["bmm."] = product_of(3, 3);
  table["mv"] = product_of(2, 1);
  table["_int_mm."] = int_mm;
  table["max_pool2d"] = max_pool2d;
  table["einsum"] = einsum;
  table["batch_norm"] = batch_norm;
  table["_make_dual"] = table["_fw_primal"] = primal;
  table["is_nonzero"] = is_nonzero;
  table["equal"] = equal;
  table["allclose"] = allclose;
  for (const char* name :
       {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
        "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
        "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}) {
    table[std::string(name) + ".vec"] = upsample;
  }
  for (const char* name : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) table[name] = recurrent;
}

}  // namespace pliant::capture
