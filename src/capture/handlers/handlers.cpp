#include "capture/handlers/handlers.h"

#include "aten/devices.h"
#include "aten/operator_call.h"
#include "capture/autograd/derivative.h"
#include "capture/calls/library.h"
#include "capture/handlers/out.h"
#include "capture/record/writes.h"
#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

const Handlers& handlers() {
  static const Handlers table = [] {
    Handlers all;
    for (const auto add : {add_shape_handlers, add_composite_handlers, add_attention_handlers,
                           add_subclass_handlers})
      add(all);
    return all;
  }();
  return table;
}

const Handler* find_handler(const OpCall& call) {
  return find_entry(call.is_in_place() ? handlers().in_place : handlers().pure, call);
}

/// Broadcasts the operands that need gradients. Autograd would sum each gradient to its operand's
/// sizes itself, but would have to know which sizes are 1.
void broadcast_for_autograd(const OpCall& call, Stack& arguments) {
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
bool traces_derivative(const OpCall& call) {
  static const std::unordered_set<std::string> costly_to_rerun = {
      "convolution",       "native_batch_norm",       "cudnn_batch_norm",
      "native_group_norm", "max_pool2d_with_indices", "avg_pool2d",
      "nll_loss2d_forward"};
  // These have rules, but their formulas ask about sizes or values.
  static const std::unordered_set<std::string> untraceable = {"prod", "scatter_reduce"};
  const c10::FunctionSchema& schema = call.op.schema();
  if (schema.hasAnyAliasInfo() || call.op.hasTag(at::Tag::nondeterministic_seeded) ||
      aten::decomposes(call.op))
    return true;
  if (call.name() == "repeat") return std::ranges::all_of(call.numbers(1), &Expr::is_constant);
  return costly_to_rerun.contains(call.name()) ||
         (find_rule(call) != nullptr && !untraceable.contains(call.name()));
}

/// Whether a library call would do all that taking the op apart does. Running it again for its
/// derivative must give the same, and some norms write their statistics without saying so.
bool can_keep_whole(const OpCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const auto is_named = [&](const char* part) {
    return call.name().find(part) != std::string::npos;
  };
  return schema.name().starts_with("aten::") && !schema.hasAnyAliasInfo() &&
         !call.op.hasTag(at::Tag::nondeterministic_seeded) &&
         !aten::autocast_of(call.device()).is_on && returns_only_tensors(schema) &&
         std::ranges::none_of(std::array{"batch_norm", "instance_norm", "moving_avg"}, is_named);
}

/// Leaves the op to torch, unless that would fix a size or cannot be captured.
Stack pass_on(OpCall& call, c10::DispatchKeySet keys, bool& is_whole) {
  Stack stack = call.arguments();
  if (call.recorder.failure || !can_keep_whole(call)) {
    call.op.redispatchBoxed(keys, &stack);
    return stack;
  }
  const Builder::Mark mark = call.builder.mark();
  try {
    ++call.facts.tentative;
    const auto done = c10::make_scope_exit([&] { --call.facts.tentative; });
    call.op.redispatchBoxed(keys, &stack);
    return stack;
  } catch (const Retry&) {
    throw;
  } catch (const std::exception&) {
    if (call.recorder.eager_fails || call.builder.draws_since(mark.nodes)) throw;
  }
  call.builder.abandon_since(mark);
  call.recorder.failure = nullptr;
  is_whole = true;
  return library_call(call);
}

/// Eager's is a view, whose elements the next op conjugates.
Stack conjugate(const OpCall& call) {
  const at::Tensor copy = call.tensor(0).conj_physical();
  imitate_view(call.recorder, copy, call.tensor(0), "the view that conj() gives");
  return {copy};
}

Tensors outputs_where(const Stack& results, bool (*is_differentiable)(const at::Tensor&)) {
  Tensors outputs;
  for (const c10::IValue& result : results)
    aten::for_each_tensor(result, [&](const at::Tensor& x) {
      outputs.push_back(is_differentiable(x) ? x : at::Tensor());
    });
  return outputs;
}

/// Whether eager's results have a history. For an operand with no elements, the parts of an op such
/// as `linalg_cond` make a constant. Only running them under autograd tells.
bool gives_history(const OpCall& call) {
  const LibraryArguments arguments(call);
  if (std::ranges::none_of(arguments.tensors, needs_gradient)) return false;
  Expr is_empty = Expr::boolean(false);
  for (const at::Tensor& tensor : arguments.tensors) {
    if (needs_gradient(tensor))
      is_empty = is_empty || eq(product(call.recorder.sizes_of(tensor)), 0);
  }
  // These are known to, so a later call with such an operand must not use this trace.
  static const std::unordered_set<std::string> makes_constants = {"linalg_cond", "linalg_norm",
                                                                  "linalg_matrix_norm"};
  const auto guard_empty_sizes = [&] {
    if (!call.facts.guard(is_empty)) return;
    for (const Expr size : call.recorder.sizes_of(arguments.tensors[0]))
      call.facts.guard(eq(size, 0));
  };
  if (makes_constants.contains(call.name())) guard_empty_sizes();
  if (is_empty.hint() == 0 || !aten::decomposes(call.op)) return true;

  Tensors leaves;
  for (const at::Tensor& tensor : arguments.tensors)
    leaves.push_back(Traced::of(tensor)->example());
  Stack stack;
  {
    const Recorder::Pause pause;
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (needs_gradient(arguments.tensors[i])) leaves[i] = leaves[i].detach().requires_grad_();
    }
    stack = aten::OperatorCall(arguments.op).arguments(leaves, hints_of(arguments.numbers));
    call.op.callBoxed(stack);
  }
  const Tensors recorded =
      outputs_where(stack, [](const at::Tensor& x) { return x.requires_grad(); });
  if (std::ranges::any_of(recorded, &at::Tensor::defined)) return true;
  guard_empty_sizes();
  return false;
}

}  // namespace

Stack library_call(OpCall& call) {
  if (aten::decomposes(call.op) && aten::autocast_of(call.device()).is_on) throw Decline();
  return uncast_library_call(call);
}

Stack uncast_library_call(OpCall& call) {
  refuse_hidden_effects(call);
  call.run_example();
  record_library_call(call, "its parts would fix a size, or be slower than torch's kernel");
  Stack results = call.results();
  if (gives_history(call))
    differentiate_by_rerun(call, outputs_where(results, [](const at::Tensor& x) {
                             return x.is_floating_point() || x.is_complex();
                           }));
  return results;
}

at::Tensor saved_copy(const at::Tensor& tensor) {
  // Any other value lasts as it is, unless the program hands it out.
  return Traced::of(tensor)->window().memory->input >= 0 ? tensor.clone() : tensor;
}

Stack call_whole(OpCall& call, c10::DispatchKeySet keys) {
  if (call.named("pin_memory") == c10::IValue(true)) throw Refusal("it makes pinned memory");
  const c10::OperatorHandle& op = call.op;
  // Inside another op it is refused, and that op is then kept whole.
  if (op.schema().name() == "aten::_conj" && call.facts.tentative == 0) return conjugate(call);
  // Autocast goes first, and calls the op again with its operands cast.
  const bool casts =
      keys.has_any(c10::autocast_dispatch_keyset) && aten::has_autocast_kernel(op, call.device());
  const bool is_opaque = call.has_opaque_dtype();
  Stack arguments = call.arguments();
  try {
    if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out))
      return call_with_out(call);
    if (is_opaque && can_keep_whole(call)) return library_call(call);
    if (const Handler* handler = casts || is_opaque ? nullptr : find_handler(call))
      return (*handler)(call);
    const bool broadcasts = op.hasTag(at::Tag::pointwise) || call.name() == "copy" ||
                            call.name() == "rsub" || call.name() == "masked_fill";
    if (broadcasts && !is_opaque && !aten::decomposes(op)) broadcast_for_autograd(call, arguments);
  } catch (const Decline&) {
    arguments = call.arguments();
  }
  OpCall passed(call.recorder, op, std::move(arguments));
  bool is_whole = false;
  Stack results = pass_on(passed, keys, is_whole);
  if (casts || is_whole) return results;
  if (const auto* derivative = find_entry(handlers().derivatives, passed))
    (*derivative)(passed, results[0].toTensor());
  if (traces_derivative(passed)) return results;
  const Tensors outputs =
      outputs_where(results, [](const at::Tensor& x) { return x.grad_fn() != nullptr; });
  if (std::ranges::any_of(outputs, &at::Tensor::defined)) differentiate_by_rerun(passed, outputs);
  return results;
}

}  // namespace pliant::capture
