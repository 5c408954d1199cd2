#include "api/deferral/probe.h"

#include "api/pure/frontend.h"
#include "aten/operators.h"
#include "capture/capture.h"

namespace pliant::api {
namespace {

bool chooses_rank(const c10::OperatorHandle& op) {
  return std::ranges::any_of(
      std::array{"aten::squeeze", "aten::linalg_", "aten::cov", "aten::corrcoef"},
      [&](const char* prefix) { return op.schema().name().starts_with(prefix); });
}

/// Leaves the op's results on the stack, and no other effect. Returns whether it drew random
/// numbers.
bool run_and_undo(const c10::OperatorHandle& op, Stack& stack) {
  const Frontend frontend;
  capture::Capture trial(frontend, {.reshapes_copy = false, .unread_products = false});
  capture::Recorder& recorder = trial.recorder();
  std::unordered_map<const c10::TensorImpl*, at::Tensor> inputs;
  const auto trace = [&](const c10::IValue& value) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& real = value.toTensor();
    at::Tensor& traced = inputs[real.unsafeGetTensorImpl()];
    if (!traced.defined()) {
      const std::vector<capture::DimensionSpec> fixed(real.dim(), {.is_static = true});
      traced = capture::add_input(recorder, real, "an operand", fixed);
    }
    return traced;
  };
  for (c10::IValue& argument : stack) argument = map_items(argument, trace);
  op.callBoxed(stack);
  for (c10::IValue& result : stack) {
    if (const capture::Traced* traced = capture::Traced::of(result.toTensor()))
      result = traced->example();
  }
  if (op.schema().is_mutable()) {
    const capture::Recorder::Pause pause;
    stack[0] = stack[0].toTensor().clone();
  }
  return recorder.builder().draws_since(0);
}

/// Likewise, but a write to an example stays, since later ops may need its values to be valid.
bool try_out(const c10::OperatorHandle& op, Stack& stack, const Tensors& inputs) {
  const at::AutoGradMode no_history(false);
  const at::Tensor target = op.schema().is_mutable() ? stack[0].toTensor() : at::Tensor();
  const bool draws = run_and_undo(op, stack);
  if (!target.defined()) return draws;
  if (std::ranges::none_of(inputs, [&](const at::Tensor& x) { return x.is_alias_of(target); }))
    target.copy_(stack[0].toTensor());
  stack[0] = target;
  return draws;
}

}  // namespace

bool can_wait(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (!schema.name().starts_with("aten::") && !schema.name().starts_with("pliant::")) return false;
  using aten::is_written;
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const std::span arguments = schema.arguments();
  if (schema.returns().empty() || !std::ranges::all_of(schema.returns(), is_tensor)) return false;
  if (std::ranges::none_of(arguments, is_written)) return true;
  return std::ranges::none_of(arguments.subspan(1), is_written) && schema.returns().size() == 1 &&
         is_written(schema.returns()[0]) && !op.hasTag(at::Tag::inplace_view) &&
         schema.name() != "aten::set_" && !schema.name().starts_with("aten::resize");
}

bool Probe::examine(Step::Op& next, const Script& script, const Tensors& inputs,
                    std::span<const ValueId> live) {
  try {
    play(std::span(script).subspan(played_), inputs, examples_, live,
         [&](const c10::OperatorHandle& op, Stack& stack) { try_out(op, stack, inputs); });
    for (const ValueId id : std::exchange(held_, {live.begin(), live.end()})) {
      if (!std::ranges::binary_search(live, id)) examples_[id] = {};
    }
    Stack stack = arguments_of(next, examples_);
    next.draws = try_out(next.op, stack, inputs);
    next.chooses_rank = chooses_rank(next.op);
    for (const c10::IValue& result : stack) {
      const at::Tensor& example = result.toTensor();
      next.results.push_back(example.defined() ? Forecast{example.key_set(), example.dtype(),
                                                          example.device(), example.dim()}
                                               : Forecast{});
      held_.push_back(static_cast<ValueId>(examples_.size()));
      examples_.emplace_back(example);
    }
    played_ = script.size() + 1;
  } catch (const capture::Refusal& refusal) {
    next.is_deferred = false;
    if (!refusal.passing) next.refusal = refusal.what();
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace pliant::api
