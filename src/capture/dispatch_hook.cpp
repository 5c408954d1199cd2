#include "capture/dispatch_hook.h"

#include "capture/record/traced.h"
#include "runtime/autograd/answers.h"

namespace pliant::capture {
namespace {

void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  runtime::Answers* answers = runtime::Answers::current();
  answers != nullptr ? answers->serve(op, keys, *stack) : below_autograd(op, keys, stack);
}

struct DispatchHook {
  static DispatchHook& instance() {
    static auto* const hook = new DispatchHook;  // never destroyed: other threads may outlive exit
    return *hook;
  }

  DispatchHook() {
    if (!dispatcher.hasBackendFallbackForDispatchKey(aten::kBelowAutograd))
      fallback.emplace(dispatcher.registerFallback(aten::kBelowAutograd, kernel, "pliant"));
  }

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  c10::KernelFunction kernel = c10::KernelFunction::makeFromBoxedFunction<&enter>();
  std::optional<c10::RegistrationHandleRAII> fallback;
  std::mutex mutex;
  int captures = 0;
  std::unordered_map<c10::OperatorHandle, c10::RegistrationHandleRAII> kernels;
};

}  // namespace

void add_capture() {
  DispatchHook& hook = DispatchHook::instance();
  const std::lock_guard lock(hook.mutex);
  ++hook.captures;
}

void drop_capture() {
  DispatchHook& hook = DispatchHook::instance();
  const std::lock_guard lock(hook.mutex);
  if (--hook.captures == 0) hook.kernels.clear();
}

void hook_op(const c10::OperatorHandle& op) {
  DispatchHook& hook = DispatchHook::instance();
  if (hook.fallback) return;
  const std::lock_guard lock(hook.mutex);
  if (hook.kernels.contains(op)) return;
  hook.kernels.emplace(
      op, hook.dispatcher.registerImpl(op.operator_name(), aten::kBelowAutograd, hook.kernel,
                                       std::nullopt, nullptr, "pliant"));
}

}  // namespace pliant::capture
