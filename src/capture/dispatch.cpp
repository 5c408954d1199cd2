#include "capture/dispatch.h"

#include "capture/autograd/autograd.h"
#include "capture/autograd/derivative.h"
#include "capture/calls/constant.h"
#include "capture/calls/library.h"
#include "capture/calls/op_effects.h"
#include "capture/dispatch_hook.h"
#include "capture/handlers/handlers.h"
#include "capture/record/sharded.h"
#include "capture/rules/rules.h"
#include "runtime/autograd/answers.h"

namespace pliant::capture {
namespace {

using aten::map_tensors;

/// Leaves only this capture's tensors and wrapped numbers among the arguments.
at::Tensor admit(Recorder& recorder, const at::Tensor& tensor) {
  const Traced* traced = Traced::of(tensor);
  if (traced != nullptr ? traced->recorder() == &recorder
                        : tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return tensor;
  if (traced == nullptr) {
    // Torch's C++ makes these from numbers without asking the dispatcher.
    const bool is_number = tensor.dim() == 0 && !tensor.requires_grad() &&
                           tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() == nullptr;
    at::Tensor stand_in =
        is_number && (recorder.autograd().taping.is_inside_op() || recorder.facts().in_backward())
            ? at::Tensor()
            : recorder.frontend().stand_in_for(tensor);
    if (stand_in.defined()) return stand_in;
    if (is_number) return record_constant(recorder, tensor);
  }
  throw Refusal("it uses a tensor that came by a route that cannot be followed");
}

Stack pop_arguments(const c10::OperatorHandle& op, Stack& stack) {
  return torch::jit::pop(stack, op.schema().arguments().size());
}

Stack admit_arguments(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  Stack arguments = pop_arguments(op, stack);
  for (c10::IValue& argument : arguments)
    argument = map_tensors(argument, [&](const at::Tensor& x) { return admit(recorder, x); });
  return arguments;
}

void push(Stack& stack, Stack values) { std::ranges::move(values, std::back_inserter(stack)); }

/// Notes the first failure, which ends the capture even if the program catches it.
void noting_failure(Recorder& recorder, const std::function<void()>& action) {
  try {
    action();
  } catch (...) {
    if (!recorder.failure) recorder.failure = std::current_exception();
    throw;
  }
}

Stack read_item(OpCall& call) {
  const at::Tensor& example = call.traced(0).example();
  if (is_opaque(dtype_of(example)))
    throw Refusal(c10::str("it reads a number of type ", example.scalar_type()));
  call.facts.require(ne(product(call.value(0).sizes()), 0));
  at::Scalar value;
  run_for_real(call.recorder,
               [&] { value = call.recorder.backends().of(example).read_number(example); });
  const Expr hint = call.recorder.expr_of(value);
  const Expr symbol = call.builder.read_number(call.value(0), hint.hint(), "item");
  if (hint.type() == shape::Type::Bool) return {call.facts.guard(ne(symbol, 0))};
  const c10::SymNode node = call.recorder.node_of(symbol);
  if (hint.type() == shape::Type::Int) return {call.recorder.sym_ints({symbol})[0]};
  return {c10::SymFloat(call.recorder.frontend().wrap_float(node))};
}

/// A traced tensor that is met outside its capture stands for its example.
void run_leaked(const c10::OperatorHandle& op, Stack& stack) {
  Stack arguments = pop_arguments(op, stack);
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [](const at::Tensor& x) {
      return Traced::of(x) != nullptr ? Traced::of(x)->example() : x;
    }));
  }
  op.callBoxed(stack);
}

/// Of a wrapper that is not sharded, a trace has only the tensors inside it.
void require_wrappers_can_follow(const OpCall& call) {
  const Tensors operands = aten::tensors_in(call.arguments());
  if (std::ranges::none_of(operands, is_unsharded_wrapper)) return;
  if (std::ranges::any_of(operands, needs_gradient))
    throw Refusal("it needs a gradient through a tensor subclass's __torch_dispatch__");
  for (const size_t i : call.written()) {
    aten::for_each_tensor(call[i], [&](const at::Tensor& x) {
      if (call.op.hasTag(at::Tag::inplace_view) ||
          (is_unsharded_wrapper(x) && call.recorder.inputs().contains(x)))
        throw Refusal("it changes a tensor that has a __torch_dispatch__ in place");
    });
  }
}

Stack call_above_autograd(OpCall& call, c10::DispatchKeySet keys) {
  if (aten::is_collective(call.op)) return call.recorder.distribution().call_collective(call);
  if (find_wrapper(call.arguments()) == nullptr) return call_whole(call, keys);
  require_wrappers_can_follow(call);
  // A wrapper is given the very ops that torch takes this one apart into.
  Stack stack = call.arguments();
  call.op.redispatchBoxed(keys, &stack);
  return stack;
}

void above_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (const runtime::Answers* answers = runtime::Answers::current()) {
    DispatchHook::cover(op);
    answers->enter(op, keys, *stack);
    return;
  }
  Recorder* recorder = Recorder::current();
  if (recorder == nullptr) {
    run_leaked(op, *stack);
    return;
  }
  DispatchHook::cover(op);
  keys = aten::keys_after(keys, aten::kAboveAutograd);
  noting_failure(*recorder, [&] {
    // Each transform unwraps the operands and calls the op again, until it comes here with none.
    if (aten::is_transforming() || keys.has(c10::DispatchKey::FuncTorchGradWrapper))
      return op.redispatchBoxed(keys, stack);
    // `torch.tensor` fills a real tensor out of the dispatcher's sight, and then announces it.
    if (op.schema().name() != "aten::lift_fresh") {
      OpCall call(*recorder, op, admit_arguments(*recorder, op, *stack));
      push(*stack, recorder->autograd().taping.record(call, [&] {
        return run_on_examples(call, [&] { return call_above_autograd(call, keys); });
      }));
    } else if (Traced::of(stack->back().toTensor()) == nullptr) {
      stack->back() = record_constant(*recorder, stack->back().toTensor());
    }
  });
}

}  // namespace

void below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (runtime::Answers* answers = runtime::Answers::current())
    return answers->serve(op, keys, *stack);
  Recorder& recorder = *Recorder::current();
  noting_failure(recorder, [&] {
    const std::string& name = op.schema().name();
    const Traced* wrapper = find_wrapper(torch::jit::last(*stack, op.schema().arguments().size()));
    if (wrapper != nullptr && wrapper->is_sharded() && name == "aten::_local_scalar_dense") {
      stack->back() = at::Tensor(wrapper->shard().local);
    } else if (wrapper != nullptr) {
      push(*stack, wrapper->wrapping()->dispatch(op, admit_arguments(recorder, op, *stack)));
      return;
    }
    // Autograd takes such an op apart, but it is passed over in inference mode.
    if (aten::decomposes(op)) {
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
      return;
    }
    OpCall call(recorder, op, admit_arguments(recorder, op, *stack));
    push(*stack, name == "aten::_local_scalar_dense" ? read_item(call) : record_op(call));
  });
}

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(_, DeferredInit, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&above_autograd>());
}
// NOLINTEND

}  // namespace pliant::capture
