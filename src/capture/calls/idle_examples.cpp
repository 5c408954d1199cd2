#include "capture/calls/idle_examples.h"

#include "aten/operators.h"

namespace pliant::capture {

bool can_spare(Recorder& recorder, const at::Tensor& operand) {
  constexpr int64_t kFewest = 1 << 16;
  return recorder.facts().traces_backward() && operand.is_cpu() && operand.numel() >= kFewest;
}

at::Tensor idle_example(at::IntArrayRef sizes, at::ScalarType type) {
  const size_t bytes = c10::multiply_integers(sizes) * c10::elementSize(type);
  at::Tensor example = at::empty({0}, type);
  c10::DataPtr zeros = backend::Backend::of(c10::kCPU).lazy_zeros(bytes);
  if (!zeros) return at::zeros(sizes, type);
  example.storage().set_data_ptr_noswap(std::move(zeros));
  example.storage().set_nbytes(bytes);
  example.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return example;
}

bool spare_pointwise(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  if (!recorder.facts().traces_backward() || !op.hasTag(at::Tag::pointwise) ||
      aten::is_custom(op) || op.schema().hasAnyAliasInfo() || op.schema().returns().size() != 1)
    return false;
  Tensors operands = aten::tensors_in(stack);
  std::erase_if(operands, [](const at::Tensor& x) { return x.dim() == 0; });
  const auto is_alike = [&](const at::Tensor& x) {
    return x.is_contiguous() && x.sizes() == operands[0].sizes();
  };
  if (operands.empty() || !can_spare(recorder, operands[0]) ||
      !std::ranges::all_of(operands, is_alike))
    return false;
  // One element shows the dtype.
  for (c10::IValue& argument : stack) {
    if (argument.isTensor() && argument.toTensor().defined() && argument.toTensor().dim() > 0)
      argument =
          aten::alias_of(argument.toTensor(), {1}, {1}, argument.toTensor().storage_offset());
  }
  op.callBoxed(stack);
  stack[0] = idle_example(operands[0].sizes(), stack[0].toTensor().scalar_type());
  return true;
}

}  // namespace pliant::capture
