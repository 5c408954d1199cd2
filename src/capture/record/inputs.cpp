#include "capture/record/inputs.h"

#include "capture/record/recorder.h"

namespace pliant::capture {

at::Tensor Inputs::add(const at::Tensor& real, const at::Tensor& example, const std::string& name,
                       std::span<const DimensionSpec> dims) {
  if (aten::has_tangent(real)) throw Refusal(name + " has a forward-mode gradient", true);
  Builder& builder = recorder_.builder();
  const int index = static_cast<int>(tensors_.size());
  std::vector<std::optional<Expr>> fixed(real.dim());
  for (size_t d = 0; d < fixed.size(); ++d) {
    if (dims[d].is_static) fixed[d] = real.sizes()[d];
  }
  const ir::Value value = recorder_.describe(
      example, name, fixed,
      [&](shape::Field field, int dim) { return shape::InputField{index, field, dim}; });
  const Val root = builder.add_external(ir::Input{index}, {}, {value})[0];
  Window window = recorder_.window_on(root);
  window.memory->input = index;
  tensors_.push_back({real, recorder_.make_tensor(window, example), root, root, window.memory});
  Traced::of(tensors_.back().traced)->input = index;
  for (size_t d = 0; d < fixed.size(); ++d) {
    // Not learnt, so that a marked tensor and an unmarked one give the same graph.
    if (const auto& range = dims[d].range) {
      const Expr inside = ge(value.sizes[d], range->low) && le(value.sizes[d], range->high);
      if (!inside.is_true())
        builder.graph().checks.push_back({inside, ir::Check::Kind::Range, builder.where()});
    }
  }
  return tensors_.back().traced;
}

Expr Inputs::add_number(Expr value, const std::string& name) {
  const shape::InputNumber origin{static_cast<int>(numbers_.size())};
  return numbers_.emplace_back(
      recorder_.owner()->scope->declare(origin, name, value.type(), value.hint()));
}

bool Inputs::contains(const at::Tensor& traced) const {
  return Traced::of(traced) != nullptr && Traced::of(traced)->input >= 0;
}

void Inputs::note_may_be_saved(const at::Tensor& traced) {
  if (contains(traced)) tensors_[Traced::of(traced)->input].may_be_saved = true;
}

void Inputs::forget_saved() {
  for (Tensor& input : tensors_) input.may_be_saved = false;
}

void Inputs::prepare_to_rebind(const Traced& input, const Traced& source) {
  const Tensor& own = tensors_[input.input];
  if (own.may_be_saved || own.memory->written || own.traced.grad_fn() || own.real.is_view() ||
      source.window().memory == own.memory)
    throw Refusal("it assigns to `.data` of a tensor whose old memory is still in use");
  if (!recorder_.facts().guard_equal(input.window().sizes, source.window().sizes))
    throw Refusal("it assigns to `.data` a tensor of other sizes");
}

void Inputs::write_back(Memory& memory) {
  if (memory.input < 0) return;
  Val& resident = tensors_[memory.input].resident;
  if (resident.id != memory.contents.id)
    resident = memory.contents = recorder_.builder().write(resident, resident, memory.contents);
}

void Inputs::write_back_all() {
  for (const Tensor& input : tensors_) write_back(*input.memory);
}

void Inputs::touch(const Memory& memory) {
  if (memory.input >= 0) tensors_[memory.input].is_touched = true;
}

bool Inputs::needs_undo(const Tensors& targets) const {
  return std::ranges::any_of(targets, [&](const at::Tensor& target) {
    const int index = Traced::of(target)->window().memory->input;
    return index >= 0 && std::ranges::any_of(tensors_, [&](const Tensor& input) {
             return input.is_touched && !aten::is_subclass(input.real) &&
                    input.real.is_alias_of(tensors_[index].real);
           });
  });
}

}  // namespace pliant::capture
