#include "capture/calls/sparing.h"

#include <ATen/ExpandUtils.h>

#include "aten/operators.h"
#include "aten/products.h"

namespace pliant::capture {
namespace {

constexpr int64_t kFewestElements = 1 << 16;
/// About a millisecond. A smaller product is not worth the risk of a second capture.
constexpr int64_t kFewestMultiplications = 1 << 25;

bool is_large(const at::Tensor& x) { return x.is_cpu() && x.numel() >= kFewestElements; }

/// Whether an op gives a contiguous result for this operand, beside a contiguous one of `sizes`.
bool follows(const at::Tensor& x, at::IntArrayRef sizes) {
  if (!x.is_cpu() || !at::is_expandable_to(x.sizes(), sizes)) return false;
  int64_t outer = INT64_MAX;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.size(d) == 1 || x.stride(d) == 0) continue;
    if (x.stride(d) >= std::exchange(outer, x.stride(d))) return false;
  }
  return true;
}

/// A copy counts, unless it changes the device or the order of the elements.
bool is_pointwise(const c10::OperatorHandle& op, const Stack& stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (stack[i].isDevice() && !stack[i].toDevice().is_cpu()) return false;
    if (arguments[i].name() == "memory_format" && !stack[i].isNone() &&
        stack[i].toMemoryFormat() != at::MemoryFormat::Preserve &&
        stack[i].toMemoryFormat() != at::MemoryFormat::Contiguous)
      return false;
  }
  return op.hasTag(at::Tag::pointwise) || op.schema().name() == "aten::_to_copy";
}

at::Tensor spared(Recorder& recorder, at::IntArrayRef sizes, at::ScalarType type) {
  at::Tensor example = Examples::zeros(sizes, type);
  if (!recorder.facts().traces_backward()) recorder.examples().add_spared(example);
  return example;
}

}  // namespace

std::optional<at::Tensor> spare_product(Recorder& recorder, const at::Tensor& left,
                                        const at::Tensor& right, at::ScalarType type) {
  // Where these differ, it is for torch to say what is wrong.
  if (!left.is_cpu() || !right.is_cpu() || left.scalar_type() != right.scalar_type() ||
      left.size(-1) != right.size(-2) || left.scalar_type() == at::kBool)
    return std::nullopt;
  const Facts& facts = recorder.facts();
  const bool is_worth_it = facts.traces_backward()
                               ? is_large(left)
                               : recorder.assumptions().unread_products && !facts.is_distributed &&
                                     left.numel() * right.size(-1) >= kFewestMultiplications;
  if (!is_worth_it) return std::nullopt;
  return spared(recorder, aten::product_sizes(left, right), type);
}

bool spare_pointwise(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  const Examples& examples = recorder.examples();
  const bool in_backward = recorder.facts().traces_backward();
  if (!(in_backward || examples.has_spared()) || !is_pointwise(op, stack) || aten::is_custom(op) ||
      op.schema().returns().size() != 1)
    return false;
  const Tensors operands = aten::tensors_in(stack);
  const auto whole = std::ranges::find_if(operands, [&](const at::Tensor& x) {
    return is_large(x) && x.is_contiguous() && (in_backward || examples.is_made_up(x));
  });
  if (whole == operands.end()) return false;
  const bool in_place = op.schema().hasAnyAliasInfo();
  if (in_place && (whole != operands.begin() || !aten::is_written(op.schema().arguments()[0])))
    return false;
  const at::IntArrayRef sizes = whole->sizes();
  // The stride of a dimension of size 1 can tell an image's memory format.
  if ((sizes.size() >= 4 && std::ranges::count(sizes, 1) > 0) ||
      !std::ranges::all_of(operands, [&](const at::Tensor& x) { return follows(x, sizes); }))
    return false;
  // One element shows the dtype.
  for (c10::IValue& argument : stack) {
    if (argument.isTensor() && argument.toTensor().defined() && argument.toTensor().dim() > 0)
      argument =
          aten::alias_of(argument.toTensor(), {1}, {1}, argument.toTensor().storage_offset());
  }
  op.callBoxed(stack);
  stack[0] = in_place ? *whole : spared(recorder, sizes, stack[0].toTensor().scalar_type());
  return true;
}

}  // namespace pliant::capture
