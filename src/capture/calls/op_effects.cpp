#include "capture/calls/op_effects.h"

#include "capture/record/writes.h"

namespace pliant::capture {
namespace {

const Memory& memory_of(const at::Tensor& traced) { return *Traced::of(traced)->window().memory; }
const at::Tensor& example_of(const at::Tensor& traced) { return Traced::of(traced)->example(); }

/// The traced tensors among some values that have examples.
Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    aten::for_each_tensor(value, [&](const at::Tensor& x) {
      if (Traced::of(x) != nullptr && Traced::of(x)->wrapping() == nullptr) tensors.push_back(x);
    });
  }
  return tensors;
}

Tensors targets_of(const OpCall& call) {
  Stack written;
  for (const size_t i : call.written()) written.push_back(call[i]);
  return tensors_in(written);
}

/// Whether an op's own kernel is unknown. The parts of one that decomposes come by in their turn.
bool is_foreign(const OpCall& call) {
  return aten::is_collective(call.op) || (aten::is_custom(call.op) && !aten::decomposes(call.op));
}

/// Whether the values of an op's examples go anywhere but into other examples.
bool shows_values(const OpCall& call) {
  return is_foreign(call) || call.op.hasTag(at::Tag::data_dependent_output) ||
         (call.op.hasTag(at::Tag::dynamic_output_shape) && call.name() != "index");
}

/// It runs for real, and may reach any input by a route of its own. So it must find the inputs as
/// eager would leave them, both now and in a plan.
void prepare_custom_operator(const OpCall& call, const Tensors& targets) {
  Recorder& recorder = call.recorder;
  if (!transaction::journal_runs_of(call.op))
    throw Refusal(call.op.schema().name() + " is a custom operator that takes no tensor");
  if (!call.facts.traces_backward()) {
    if (recorder.examples().has_copies()) throw Retry(&Assumptions::private_writes);
    call.builder.test_failures();  // eager would not have come this far
    recorder.inputs().write_back_all();
  }
  const bool needs_undo = recorder.inputs().needs_undo(targets);
  const Recorder::Pause pause;
  for (const at::Tensor& target : targets) {
    if (needs_undo) recorder.inputs().touch(memory_of(target));
    // The journal learns from this what changes, also of a tensor that only the capture has.
    if (needs_undo || memory_of(target).input < 0)
      recorder.transaction().save({example_of(target)});
    if (memory_of(target).input >= 0) recorder.examples().keep_in_place(example_of(target));
  }
}

void prepare_input(const OpCall& call, const at::Tensor& target) {
  Recorder& recorder = call.recorder;
  Stack arguments;
  for (const c10::IValue& argument : call.arguments()) {
    arguments.push_back(aten::map_tensors(argument, [](const at::Tensor& x) {
      return Traced::of(x) != nullptr ? example_of(x) : x;
    }));
  }
  const Recorder::Pause pause;
  transaction::Region region = transaction::region_written(call.op, arguments, example_of(target));
  if (!recorder.assumptions().private_writes || !recorder.examples().copy_for_write(region))
    recorder.transaction().save(std::move(region));
}

}  // namespace

Stack run_on_examples(const OpCall& call, const std::function<Stack()>& run) {
  Examples& examples = call.recorder.examples();
  const Tensors operands = tensors_in(call.arguments());
  for (const at::Tensor& operand : operands) examples.move_to_copy(example_of(operand));
  const bool is_made_up = std::ranges::any_of(
      operands, [&](const at::Tensor& x) { return examples.is_made_up(example_of(x)); });
  const auto retry = [&] {
    return Retry(examples.has_spared() ? &Assumptions::unread_products
                                       : &Assumptions::unread_checkpoints);
  };
  // A custom operator may also find, by a route of its own, what has been written to an input.
  const bool may_see = is_made_up ? shows_values(call) : is_foreign(call) && examples.has_spared();
  if (may_see && !call.facts.traces_backward()) throw retry();

  Stack results;
  try {
    results = run();
  } catch (const c10::Error&) {
    if (!is_made_up) throw;
    call.recorder.failure = nullptr;  // the zeros may be its only cause
    throw retry();
  }
  if (aten::is_view_op(call.op)) return results;
  if (is_made_up) {
    for (const at::Tensor& x : tensors_in(results)) examples.add_made_up(example_of(x));
    for (const at::Tensor& x : targets_of(call)) examples.add_made_up(example_of(x));
  }
  if (!aten::is_custom(call.op)) {
    for (const at::Tensor& operand : operands) call.recorder.inputs().touch(memory_of(operand));
  }
  return results;
}

void prepare_effects(const OpCall& call) {
  const Tensors targets = targets_of(call);
  for (const at::Tensor& target : targets) prepare_write(call.recorder, *Traced::of(target));
  if (aten::is_custom(call.op)) return prepare_custom_operator(call, targets);
  for (const at::Tensor& target : targets) {
    if (memory_of(target).input >= 0) prepare_input(call, target);
  }
  for (const at::Tensor& operand : tensors_in(call.arguments()))
    call.recorder.examples().move_to_copy(example_of(operand));
}

bool spares_elements_of_input(const OpCall& call) {
  // A GPU's kernel writes them all in eager too.
  return call.is_in_place() && call.name() == "masked_fill" && call.device() == ir::Device::Cpu &&
         memory_of(call[0].toTensor()).input >= 0;
}

}  // namespace pliant::capture
