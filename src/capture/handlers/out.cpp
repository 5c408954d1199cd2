#include "capture/handlers/out.h"

#include <torch/csrc/jit/runtime/operator.h>

#include "aten/devices.h"
#include "aten/operators.h"
#include "capture/autograd/derivative.h"

namespace pliant::capture {
namespace {

/// The overload that takes the first `count` arguments alone, and returns the others.
c10::OperatorHandle without_outs(const c10::FunctionSchema& schema, size_t count) {
  const auto is_same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.real_type() == *b.real_type();
  };
  for (const auto& op :
       torch::jit::getAllOperatorsFor(c10::Symbol::fromQualString(schema.name()))) {
    const c10::FunctionSchema& other = op->schema();
    const auto found = c10::Dispatcher::singleton().findSchema(other.operator_name());
    if (found && !other.hasAnyAliasInfo() &&
        other.returns().size() == schema.arguments().size() - count &&
        std::ranges::equal(other.arguments(), std::span(schema.arguments()).first(count), is_same))
      return *found;
  }
  throw Decline();
}

/// Whether eager might read an element that it has written.
bool meets(const OpCall& call, const at::Tensor& out, const at::Tensor& operand) {
  return Traced::of(operand) != nullptr &&
         Traced::of(operand)->window().memory == Traced::of(out)->window().memory &&
         !(operand.is_same(out) && call.op.hasTag(at::Tag::pointwise));
}

/// Eager resizes it without a warning, and nothing else can show its memory.
bool is_blank(const at::Tensor& out) {
  const Window& window = Traced::of(out)->window();
  return window.memory->input < 0 && window.memory.use_count() == 1 && product(window.sizes) == 0;
}

}  // namespace

Stack call_with_out(OpCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const auto count =
      static_cast<size_t>(std::ranges::find_if(schema.arguments(), &c10::Argument::is_out) -
                          schema.arguments().begin());
  const at::ArrayRef<c10::IValue> outs = at::ArrayRef(call.arguments()).slice(count);
  if (aten::is_custom(call.op) || call.op.hasTag(at::Tag::nondeterministic_seeded) ||
      aten::autocast_of(call.device()).is_on ||
      !std::ranges::all_of(outs, &c10::IValue::isTensor) ||
      std::ranges::any_of(aten::tensors_in(call.arguments()), needs_gradient))
    throw Decline();
  for (size_t i = count; i < call.arguments().size(); ++i) {
    for (const at::Tensor& operand : aten::tensors_in(at::ArrayRef(call.arguments()).slice(0, i))) {
      if (meets(call, call.tensor(i), operand)) throw Decline();
    }
  }

  const Builder::Mark mark = call.builder.mark();
  Stack results(call.arguments().begin(), call.arguments().begin() + count);
  without_outs(schema, count).callBoxed(results);
  const auto fits = [&](const c10::IValue& result, const c10::IValue& given) {
    const at::Tensor& x = result.toTensor();
    const at::Tensor& out = given.toTensor();
    if (x.dtype() != out.dtype() || x.device() != out.device()) return false;
    if (is_blank(out)) return Traced::of(x)->example().is_contiguous();
    return call.facts.guard_equal(call.recorder.sizes_of(x), call.recorder.sizes_of(out));
  };
  if (!std::ranges::equal(results, outs, fits)) {
    call.builder.abandon_since(mark);
    throw Decline();
  }
  for (size_t i = 0; i < outs.size(); ++i) {
    const at::Tensor& out = outs[i].toTensor();
    if (is_blank(out)) {
      out.set_data(results[i].toTensor().clone(at::MemoryFormat::Contiguous));
    } else {
      out.copy_(results[i].toTensor());
    }
  }
  return outs.vec();
}

}  // namespace pliant::capture
