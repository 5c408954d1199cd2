#include "backend/draws.h"

#include "aten/keys.h"
#include "aten/operators.h"

namespace pliant::backend {
namespace {

/// That of the first argument which is not on the CPU.
c10::Device device_of(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const Stack& stack) {
  if (keys.highestBackendKey() == c10::BackendComponent::CPUBit) return c10::kCPU;
  for (const at::Tensor& x :
       aten::tensors_in(torch::jit::last(stack, op.schema().arguments().size()))) {
    if (!x.is_cpu()) return x.device();
  }
  return c10::kCPU;
}

void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Backend* backend = Backend::find(device_of(op, keys, *stack));
  backend != nullptr ? backend->draw(op, keys, stack) : aten::call_device_kernel(op, keys, stack);
}

}  // namespace

void intercept_draws(bool (*draws)(const c10::OperatorHandle& op)) {
  static std::mutex mutex;
  static std::unordered_set<c10::OperatorHandle> intercepted;
  const std::lock_guard lock(mutex);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && draws(*op) && !op->schema().argumentIndexWithName("device") &&
        intercepted.insert(*op).second)
      aten::intercept<&draw>(*op);
  }
}

}  // namespace pliant::backend
