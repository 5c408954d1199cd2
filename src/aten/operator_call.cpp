#include "aten/operator_call.h"

#include "aten/arguments.h"
#include "aten/devices.h"
#include "aten/keys.h"
#include "aten/operators.h"
#include "aten/tensors.h"

namespace pliant::aten {
namespace {

/// A tensor that is safe to write. It keeps its strides, on which a random fill's order depends.
at::Tensor writable(const at::Tensor& tensor) {
  if (tensor.use_count() == 1 && tensor.storage().use_count() == 1) return tensor;
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

}  // namespace

c10::OperatorHandle find_operator(const ir::Operator& op) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(op.name.c_str(), op.overload.c_str());
}

ir::CallSite current_call_site() {
  return {current_autocast(), at::GradMode::is_enabled(), c10::InferenceMode::is_enabled()};
}

void call_from(const ir::CallSite& site, const c10::OperatorHandle& op, Stack& stack) {
  std::optional<c10::InferenceMode> inference_mode;
  if (site.inference != c10::InferenceMode::is_enabled()) inference_mode.emplace(site.inference);
  const BelowAutograd below;
  const at::AutoGradMode grad_mode(site.grad);
  const c10::impl::ForceDispatchKeyGuard keys;
  const auto restore =
      c10::make_scope_exit([before = current_autocast()] { set_autocast(before); });
  set_autocast(site.autocast);
  op.callBoxed(stack);
}

OperatorCall::OperatorCall(const ir::Operator& op)
    : op_(op), handle_(find_operator(op)), literals_(op.arguments.size()) {
  for (size_t i = 0; i < literals_.size(); ++i) {
    if (!op.arguments[i].contains<ir::Argument::Tensor, ir::Argument::Number>())
      literals_[i] = to_value(op.arguments[i], *handle_.schema().arguments()[i].type(), {}, {});
  }
}

Stack OperatorCall::arguments(const Tensors& operands, at::IntArrayRef numbers) const {
  const std::vector<c10::Argument>& declared = handle_.schema().arguments();
  Stack stack;
  stack.reserve(literals_.size());
  for (size_t i = 0; i < literals_.size(); ++i) {
    stack.push_back(literals_[i]
                        ? *literals_[i]
                        : to_value(op_.arguments[i], *declared[i].type(), operands, numbers));
  }
  return stack;
}

Tensors OperatorCall::run(Tensors operands, at::IntArrayRef numbers,
                          const std::vector<bool>& in_place,
                          const BeforeWrite& before_write) const {
  for (size_t i = 0; i < op_.operand_orders.size(); ++i) {
    if (!op_.operand_orders[i].empty()) order_unit_strides(operands[i], op_.operand_orders[i]);
  }
  const auto stays = [&](size_t i) { return !in_place.empty() && in_place[i]; };
  Tensors results;
  for (const size_t i : op_.written)
    results.push_back(operands[i] = stays(i) ? alias_of(operands[i]) : writable(operands[i]));
  Stack stack = arguments(operands, numbers);
  for (const size_t i : op_.written) {
    if (op_.needs_undo && stays(i)) before_write(stack, operands[i]);
  }
  op_.site ? call_from(*op_.site, handle_, stack) : handle_.callBoxed(stack);
  const auto take = [&](const at::Tensor& result) {
    const bool is_view = !operands.empty() && result.has_storage() &&
                         result.is_alias_of(operands[0]) && !operands[0].is_inference();
    if (is_view)
      result.unsafeGetTensorImpl()->set_version_counter(
          operands[0].unsafeGetTensorImpl()->version_counter());
    results.push_back(resolved(result));
  };
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::AliasInfo* alias = handle_.schema().returns()[i].alias_info();
    if (alias == nullptr || !alias->isWrite()) for_each_tensor(stack[i], take);
  }
  return results;
}

}  // namespace pliant::aten
