#include "capture/whole.h"

#include "capture/derivative.h"
#include "capture/library.h"
#include "capture/views.h"

namespace pliant::capture {
namespace {

/// A handler throws Decline to leave the op to torch.
using Handler = std::function<Stack(Call&)>;

const at::Tensor& tensor(const Call& call, size_t i) {
  std::ignore = call.traced(i);
  return call[i].toTensor();
}

/// Copies where eager may return an alias, and notes the guess.
at::Tensor copy_unless_aliased(Call& call, at::MemoryFormat format, PendingCopy guess) {
  const Memory& source = *call.traced(0).window().memory;
  const at::Tensor copy = tensor(call, 0).clone(format);
  const bool is_certain = std::ranges::all_of(guess.reasons, &Expr::is_constant);
  if (call.facts.in_backward() || is_certain) return copy;
  source.pending->push_back(std::move(guess));
  Traced::of(copy)->window().memory->pending = source.pending;
  return copy;
}

/// A condition, true at nearly all sizes, under which eager's reshape has the layout of a copy:
/// either the source is contiguous after all, or what keeps it from being a view is still so.
Expr gives_contiguous(Facts& facts, const Window& window, const Sizes& sizes) {
  Expr copies = Expr::boolean(true);
  reshape(facts, window, sizes, [&](Expr condition) {
    if (!condition.is_constant()) copies = copies && !condition;
    return condition.is_true();
  });
  return copies ||
         is_packed(window.layout, window.sizes, ir::contiguous_order(window.sizes.size()));
}

Stack reshape_to(Call& call, const Sizes& wanted) {
  const at::Tensor& x = tensor(call, 0);
  const Window& window = call.traced(0).window();
  const Sizes sizes = call.facts.infer_sizes(wanted, product(window.sizes));
  const std::vector<c10::SymInt> shape = call.recorder.sym_ints(sizes);
  if (reshape(call.facts, window, sizes, ir::provable)) return {x.view_symint(shape)};
  PendingCopy guess;
  guess.eager_aliases = reshape(call.facts, window, sizes, [&](Expr condition) {
                          return guess.reasons.emplace_back(condition).hint() != 0;
                        }).has_value();
  if (!call.facts.in_backward()) {
    const bool looks_alike = call.facts.guard(gives_contiguous(call.facts, window, sizes));
    if (guess.eager_aliases && (!looks_alike || call.recorder.caution().exact_aliasing))
      return {x.view_symint(shape)};
    for (const Expr reason : looks_alike ? Sizes() : guess.reasons) call.facts.guard(reason);
  }
  return {at::_unsafe_view_symint(
      copy_unless_aliased(call, at::MemoryFormat::Contiguous, std::move(guess)), shape)};
}

Stack flatten(Call& call) {
  Sizes sizes = call.value(0).sizes();
  const int first = call.dim(1, sizes.size());
  const int last = call.dim(2, sizes.size());
  if (first >= last) throw Decline();
  sizes[first] = product(std::span(sizes).subspan(first, last - first + 1));
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + last + 1);
  return reshape_to(call, sizes);
}

/// As `broadcast_to`, for a result that the program keeps. Autograd does not know that it is a view,
/// and so would miss a later write.
at::Tensor broadcast_view(Call& call, const at::Tensor& x, const Sizes& sizes) {
  at::Tensor result = broadcast_to(call.recorder, x, sizes);
  if (needs_gradient(x) && !result.is_same(x)) Traced::of(x)->window().memory->has_opaque_alias = true;
  return result;
}

/// Torch's derivative needs to know which dimensions repeat.
Stack expand(Call& call) {
  if (!needs_gradient(tensor(call, 0))) throw Decline();
  const Sizes from = call.value(0).sizes();
  const Sizes to = expanded_sizes(call, from);
  if (std::equal(from.rbegin(), from.rend(), to.rbegin(), [](Expr a, Expr b) { return a == 1 || a == b; })) throw Decline();
  return {broadcast_view(call, tensor(call, 0), to)};
}

Stack broadcast_tensors(Call& call) {
  Tensors tensors = call[0].toTensorVector();
  Sizes sizes;
  for (const at::Tensor& x : tensors) sizes = call.facts.broadcast(sizes, call.recorder.sizes_of(x));
  for (at::Tensor& x : tensors) x = broadcast_view(call, x, sizes);
  return {tensors};
}

/// Torch's own passes over an empty tensor.
Stack dropout(Call& call) {
  const double rate = call[1].toDouble();
  if (!call[2].toBool() || !(rate > 0 && rate < 1)) throw Decline();
  return {tensor(call, 0) * at::empty_like(tensor(call, 0)).bernoulli_(1 - rate).div_(1 - rate)};
}

Stack contiguous(Call& call) {
  const Window& window = call.traced(0).window();
  const at::MemoryFormat format = call[1].toMemoryFormat();
  const auto order = order_of(format, window.sizes.size());
  if (!order) throw Decline();
  const Expr packed = call.facts.simplify(is_packed(window.layout, window.sizes, *order));
  const bool exact = call.recorder.caution().exact_aliasing && !call.facts.in_backward();
  if (packed.is_true() || (exact && call.facts.guard(packed))) return {call[0]};
  return {copy_unless_aliased(call, format, {{packed}, packed.hint() != 0})};
}

Stack chunk(Call& call) {
  const Sizes sizes = call.value(0).sizes();
  const int64_t most = call[1].toInt();
  if (sizes.empty() || most <= 0) throw Decline();
  const int dim = call.dim(2, sizes.size());
  const Expr each = ceildiv(sizes[dim], most);
  const int64_t count =
      call.facts.specialize(select(eq(sizes[dim], 0), most, ceildiv(sizes[dim], each))).hint();
  Sizes lengths(count, each);
  lengths.back() = sizes[dim] - each * (count - 1);
  return {tensor(call, 0).split_with_sizes_symint(call.recorder.sym_ints(lengths), dim)};
}

/// Records the op as one library call, though torch could take it apart.
Stack library_call(Call& call) {
  if (decomposes(call.op) && at::autocast::is_autocast_enabled(at::kCPU)) throw Decline();  // its parts may be cast
  call.run_example();
  record_library_call(call);
  Stack results = call.results();
  Tensors outputs;
  for (const c10::IValue& result : results)
    runtime::for_each_tensor(result, [&](const at::Tensor& x) {
      outputs.push_back(x.is_floating_point() ? x : at::Tensor());
    });
  if (std::ranges::any_of(LibraryArguments(call).tensors, needs_gradient))
    differentiate_by_rerun(call, outputs);
  return results;
}

Stack product_with_bias(Call& call, const at::Tensor& a, const at::Tensor& b, size_t bias) {
  // In half precision the bias must be added before the product is rounded.
  if (is_half(call.value(bias).dtype()) ||
      call.value(bias).dtype() != dtype_of(Traced::of(a)->example()))
    return library_call(call);
  return {matmul_add(call.recorder, a, b, tensor(call, bias))};
}

Stack linear(Call& call) {
  if (tensor(call, 0).dim() == 0 || tensor(call, 1).dim() != 2) throw Decline();
  if (!call.has(2)) return {matmul(call.recorder, tensor(call, 0), tensor(call, 1).t())};
  if (tensor(call, 2).dim() > 1) throw Decline();
  return product_with_bias(call, tensor(call, 0), tensor(call, 1).t(), 2);
}

Stack addmm(Call& call) {
  if (to_float(call.number(3)) != Expr::real(1) || to_float(call.number(4)) != Expr::real(1))
    return library_call(call);
  if (tensor(call, 1).dim() != 2 || tensor(call, 2).dim() != 2) throw Decline();
  return product_with_bias(call, tensor(call, 1), tensor(call, 2), 0);
}

/// A product whose operands must have these ranks, or any rank but 0 for -1.
Handler product_of(int64_t left, int64_t right) {
  return [=](Call& call) -> Stack {
    const at::Tensor& a = tensor(call, 0);
    const at::Tensor& b = tensor(call, 1);
    if (left < 0 ? a.dim() == 0 || b.dim() == 0 : a.dim() != left || b.dim() != right)
      throw Decline();
    if (left == 3) call.facts.require(eq(call.value(0).sizes()[0], call.value(1).sizes()[0]));
    return {matmul(call.recorder, a, b)};
  };
}

Stack attention(Call& call) {
  if (call[4].toDouble() > 0) throw Decline();  // running it again would draw another mask
  return library_call(call);
}

Stack recurrent(Call& call) {
  if (call.named("dropout").toDouble() > 0 && call.named("train").toBool()) throw Decline();
  return library_call(call);
}

Stack einsum(Call& call) {
  if (call[1].toListRef().size() < 2) throw Decline();  // it may be a view
  return library_call(call);
}

Stack is_nonzero(Call& call) {
  call.facts.require(eq(product(call.value(0).sizes()), 1));
  return {(tensor(call, 0).scalar_type() == at::kBool ? tensor(call, 0) : tensor(call, 0).ne(0))
              .item()};
}

Stack equal(Call& call) {
  const Sizes a = call.value(0).sizes();
  const Sizes b = call.value(1).sizes();
  const bool same_sizes =
      std::ranges::equal(a, b, [&](Expr x, Expr y) { return call.facts.guard(eq(x, y)); });
  return {same_sizes && tensor(call, 0).eq(tensor(call, 1)).all().item<bool>()};
}

Stack allclose(Call& call) {
  return {at::isclose(tensor(call, 0), tensor(call, 1), call[2].toDouble(), call[3].toDouble(),
                      call[4].toBool())
              .all()
              .item<bool>()};
}

const Handler* find_handler(const Call& call) {
  static const auto handlers = [] {
    std::unordered_map<std::string, Handler> table = {{"reshape", [](Call& call) { return reshape_to(call, call.numbers(1)); }},
        {"reshape_as", [](Call& call) { return reshape_to(call, call.value(1).sizes()); }},
        {"flatten.using_ints", flatten}, {"expand", expand}, {"broadcast_tensors", broadcast_tensors}, {"dropout", dropout}, {"einsum", einsum},
                                                      {"contiguous", contiguous},
                                                      {"chunk", chunk},
                                                      {"linear", linear},
                                                      {"addmm.", addmm},
                                                      {"matmul", product_of(-1, -1)},
                                                      {"mm.", product_of(2, 2)},
                                                      {"bmm.", product_of(3, 3)},
                                                      {"mv", product_of(2, 1)},
                                                      {"is_nonzero", is_nonzero},
                                                      {"equal", equal},
                                                      {"allclose", allclose},
                                                      {"scaled_dot_product_attention", attention}};
    for (const char* name : {"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
                             "_upsample_nearest_exact1d", "_upsample_nearest_exact2d",
                             "_upsample_nearest_exact3d", "upsample_linear1d",
                             "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"}) {
      table[std::string(name) + ".vec"] = library_call;
    }
    for (const char* name : {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"}) table[name] = recurrent;
    return table;
  }();
  return call.is_in_place() ? nullptr : find_entry(handlers, call);
}

/// Broadcasts the operands that need gradients. Autograd would sum each gradient to its operand's
/// sizes itself, but would have to know which sizes are 1.
void broadcast_for_autograd(const Call& call, Stack& arguments) {
  const auto is_operand = [&](size_t i) {
    return call.has(i) && !call.is_number(i) && call[i].toTensor().dim() > 0;
  };
  const auto is_differentiated = [&](size_t i) {
    return is_operand(i) && needs_gradient(call[i].toTensor());
  };
  const ir::Order positions = ir::contiguous_order(arguments.size());
  if (std::ranges::none_of(positions, is_differentiated) ||
      call.written().size() > (call.is_in_place() ? 1 : 0))
    return;
  Sizes sizes = call.is_in_place() ? call.value(0).sizes() : Sizes();
  for (const int i : positions) {
    if (!is_operand(i)) continue;
    if (call.is_in_place()) {
      call.facts.require_broadcasts_to(call.value(i).sizes(), sizes);
    } else {
      sizes = call.facts.broadcast(sizes, call.value(i).sizes());
    }
  }
  for (const int i : positions) {
    if (is_differentiated(i)) arguments[i] = broadcast_to(call.recorder, call[i].toTensor(), sizes);
  }
}

/// Whether to trace torch's derivative. The others are library calls in any case, and their
/// formulas often fix sizes, so they are differentiated by running them again.
bool traces_derivative(const Call& call) {
  static const std::unordered_set<std::string> costly_to_rerun = {
      "convolution", "native_batch_norm", "native_group_norm", "max_pool2d_with_indices",
      "avg_pool2d",  "nll_loss_forward",  "nll_loss2d_forward"};
  const c10::FunctionSchema& schema = call.op.schema();
  if (schema.hasAnyAliasInfo() || call.op.hasTag(at::Tag::nondeterministic_seeded) ||
      decomposes(call.op))
    return true;
  return costly_to_rerun.contains(call.name()) ||
         (find_rule(call) != nullptr && call.name() != "prod");
}

}  // namespace

Stack call_whole(Recorder& recorder, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 Stack arguments) {
  Call call(recorder, op, arguments);
  // Autocast goes first, and calls the op again with its operands cast.
  const bool casts = keys.has(c10::DispatchKey::AutocastCPU) &&
                     op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU);
  try {
    if (const Handler* handler = casts ? nullptr : find_handler(call)) return (*handler)(call);
    const bool broadcasts = op.hasTag(at::Tag::pointwise) || call.name() == "copy" ||
                            call.name() == "rsub" || call.name() == "masked_fill";
    if (broadcasts && !decomposes(op)) broadcast_for_autograd(call, arguments);
  } catch (const Decline&) {
    arguments = call.arguments();
  }
  const Call passed(recorder, op, arguments);
  op.redispatchBoxed(keys, &arguments);
  if (casts || traces_derivative(passed)) return arguments;
  Tensors outputs;
  for (const c10::IValue& result : arguments)
    runtime::for_each_tensor(
        result, [&](const at::Tensor& x) { outputs.push_back(x.grad_fn() ? x : at::Tensor()); });
  if (std::ranges::any_of(outputs, &at::Tensor::defined)) differentiate_by_rerun(passed, outputs);
  return arguments;
}

}  // namespace pliant::capture
