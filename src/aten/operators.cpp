#include "aten/operators.h"

namespace pliant::aten {

bool is_custom(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return !name.starts_with("aten::") && !name.starts_with("pliant::");
}

bool is_view_op(const c10::OperatorHandle& op) {
  return op.schema().hasAnyAliasInfo() &&
         (!op.schema().is_mutable() || op.hasTag(at::Tag::inplace_view));
}

bool decomposes(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

bool is_collective(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("_c10d_functional");
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

void for_each_tensor(const c10::IValue& value,
                     const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch != nullptr ? from_torch->msg() : error.what();
  return text.substr(0, text.find('\n'));
}

at::Tensor resolved(const at::Tensor& result) {
  const bool is_lazy = result.is_conj() || result.is_neg();
  return is_lazy && result.storage().use_count() == 1 ? result.resolve_conj().resolve_neg()
                                                      : result;
}

}  // namespace pliant::aten
