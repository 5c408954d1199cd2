#include "aten/operator_call.h"

#include "aten/tensors.h"
#include "ir/printer.h"
#include "transaction/operator_runs.h"

namespace pliant::runtime {
namespace {

using Kind = Argument::Kind;

c10::IValue fill(const Argument& argument, const Tensors& operands, at::IntArrayRef numbers) {
  const auto list = [&]<class T>(c10::List<T> items) {
    items.reserve(argument.items.size());
    for (const Argument& item : argument.items)
      items.push_back(fill(item, operands, numbers).to<T>());
    return c10::IValue(std::move(items));
  };
  switch (argument.kind) {
    case Kind::Constant: break;
    case Kind::Tensor: return operands[argument.index];
    case Kind::Number: return to_scalar(argument.type, numbers[argument.index]);
    case Kind::WrappedNumber: return wrap_number(to_scalar(argument.type, numbers[argument.index]));
    case Kind::Ints: return list(c10::List<int64_t>());
    case Kind::Tensors: return list(c10::List<at::Tensor>());
    case Kind::OptionalTensors: return list(c10::List<std::optional<at::Tensor>>());
    case Kind::Scalars: return list(c10::List<at::Scalar>());
  }
  return argument.constant;
}

std::string text(const c10::IValue& constant) {
  if (!constant.isTensor()) return c10::str(constant);
  const at::Tensor& wrapped = constant.toTensor();
  return wrapped.defined() ? c10::str(at::native::_local_scalar_dense_cpu(wrapped)) : "None";
}

std::string text(const Argument& argument, std::span<const std::string> tensors,
                 std::span<const std::string> numbers) {
  if (argument.kind == Kind::Tensor) return tensors[argument.index];
  if (argument.kind == Kind::Number || argument.kind == Kind::WrappedNumber)
    return numbers[argument.index];
  if (argument.kind == Kind::Constant) return text(argument.constant);
  std::vector<std::string> items;
  items.reserve(argument.items.size());
  for (const Argument& item : argument.items) items.push_back(text(item, tensors, numbers));
  return "[" + ir::join(items) + "]";
}

/// A tensor that is safe to write. It keeps its strides, on which a random fill's order depends.
at::Tensor writable(const at::Tensor& tensor) {
  if (tensor.use_count() == 1 && tensor.storage().use_count() == 1) return tensor;
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

}  // namespace

std::string FunctionCall::print(std::span<const std::string> tensors,
                                std::span<const std::string> numbers) const {
  return name_ + "(" + ir::join(tensors) + (tensors.empty() || numbers.empty() ? "" : ", ") +
         ir::join(numbers) + ")";
}

void for_each_tensor(const c10::IValue& value,
                     const std::function<void(const at::Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

at::Tensor resolved(const at::Tensor& result) {
  const bool is_lazy = result.is_conj() || result.is_neg();
  return is_lazy && result.storage().use_count() == 1 ? result.resolve_conj().resolve_neg()
                                                      : result;
}

void CallSite::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  std::optional<c10::InferenceMode> inference_mode;
  if (inference != c10::InferenceMode::is_enabled()) inference_mode.emplace(inference);
  const BelowAutograd below;
  const at::AutoGradMode grad_mode(grad);
  const auto restore = c10::make_scope_exit([before = at::autocast::get_autocast_dtype(at::kCPU)] {
    at::autocast::set_autocast_dtype(at::kCPU, before);
  });
  const c10::impl::ForceDispatchKeyGuard keys;
  at::autocast::set_autocast_enabled(at::kCPU, autocast);
  at::autocast::set_autocast_dtype(at::kCPU, autocast_dtype);
  op.callBoxed(stack);
}

torch::jit::Stack OperatorCall::arguments(const Tensors& operands, at::IntArrayRef numbers) const {
  torch::jit::Stack stack;
  stack.reserve(arguments_.size());
  for (const Argument& argument : arguments_) stack.push_back(fill(argument, operands, numbers));
  return stack;
}

Tensors OperatorCall::run_in_place(Tensors operands, at::IntArrayRef numbers,
                                   const std::vector<bool>& in_place,
                                   const std::function<void(Region)>& save) const {
  for (size_t i = 0; i < operand_orders.size(); ++i) {
    if (!operand_orders[i].empty()) order_unit_strides(operands[i], operand_orders[i]);
  }
  Tensors results;
  for (const size_t i : written_) {
    const bool stays = !in_place.empty() && in_place[i];
    results.push_back(operands[i] = stays ? alias_of(operands[i]) : writable(operands[i]));
  }
  torch::jit::Stack stack = arguments(operands, numbers);
  for (const size_t i : written_) {
    if (needs_undo && !in_place.empty() && in_place[i])
      save(region_written(op_, stack, operands[i]));
  }
  site ? site->call(op_, stack) : op_.callBoxed(stack);
  const auto take = [&](const at::Tensor& result) {
    const bool is_view = !operands.empty() && result.has_storage() &&
                         result.is_alias_of(operands[0]) && !operands[0].is_inference();
    if (is_view)
      result.unsafeGetTensorImpl()->set_version_counter(
          operands[0].unsafeGetTensorImpl()->version_counter());
    results.push_back(resolved(result));
  };
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::AliasInfo* alias = op_.schema().returns()[i].alias_info();
    if (alias == nullptr || !alias->isWrite()) for_each_tensor(stack[i], take);
  }
  return results;
}

bool OperatorCall::draws_random_numbers() const {
  if (is_custom(op_)) return true;  // nothing says whether it does
  if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const std::optional<int> dropout = op_.schema().argumentIndexWithName("dropout_p");
  return !dropout || arguments_[*dropout].constant != c10::IValue(0.0);
}

std::string OperatorCall::print(std::span<const std::string> tensors,
                                std::span<const std::string> numbers) const {
  const std::string list = text({.kind = Kind::Tensors, .items = arguments_}, tensors, numbers);
  return c10::str(op_.operator_name(), "(", list.substr(1, list.size() - 2), ")");
}

}  // namespace pliant::runtime
