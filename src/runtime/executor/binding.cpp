#include "runtime/executor/binding.h"

#include "aten/tensors.h"

namespace pliant::runtime {
namespace {

using ir::Spacing;

bool accept(plan::Binding::Number number, int64_t value, int64_t* registers) {
  if (number.binds) registers[number.reg] = value;
  return registers[number.reg] == value;
}

bool has_layout(const plan::Binding& binding, const at::Tensor& tensor, int64_t* registers) {
  const bool is_dense = binding.spacing.empty();
  if (tensor.numel() == 0) return is_dense;
  aten::StrideWalk walk;
  for (const int d : std::views::reverse(binding.order)) {
    const Spacing expected = is_dense ? Spacing::Packed : binding.spacing[d];
    if (tensor.size(d) == 1 && (expected == Spacing::Packed || expected == Spacing::Repeated)) {
      if (expected == Spacing::Packed) walk.pass(walk.end, 1);  // as `ir::layout_of` does
      continue;
    }
    const auto [spacing, gap] = walk.spacing_of(tensor.stride(d));
    if (spacing != expected || gap < 0) return false;
    if (!is_dense && !accept(binding.gaps[d], gap, registers)) return false;
    walk.pass(tensor.stride(d), tensor.size(d));
  }
  return true;
}

}  // namespace

Fit bind(const plan::Binding& binding, const at::Tensor& tensor, int64_t* registers) {
  if (!tensor.defined() || tensor.scalar_type() != aten::to_torch(binding.dtype))
    return Fit::WrongType;
  const at::IntArrayRef sizes = tensor.sizes();
  if (sizes.size() != binding.sizes.size()) return Fit::WrongType;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!accept(binding.sizes[d], sizes[d], registers)) return Fit::WrongSize;
  }
  if (binding.unit_strides != plan::kNone)
    registers[binding.unit_strides] = aten::unit_stride_code(tensor);
  const bool fits =
      binding.is_contiguous ? tensor.is_contiguous() : has_layout(binding, tensor, registers);
  return fits ? Fit::Yes : Fit::WrongLayout;
}

}  // namespace pliant::runtime
