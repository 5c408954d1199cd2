#include "capture/dispatch_hook.h"

#include "aten/keys.h"
#include "capture/dispatch.h"

namespace pliant::capture {
namespace {

struct Registrations {
  static Registrations& instance() {
    static auto* const all = new Registrations;  // never destroyed: other threads may outlive exit
    return *all;
  }

  Registrations() {
    if (!dispatcher.hasBackendFallbackForDispatchKey(aten::kBelowAutograd))
      fallback.emplace(dispatcher.registerFallback(aten::kBelowAutograd, kernel, "pliant"));
  }

  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  c10::KernelFunction kernel = c10::KernelFunction::makeFromBoxedFunction<&below_autograd>();
  std::optional<c10::RegistrationHandleRAII> fallback;
  std::mutex mutex;
  int hooks = 0;
  std::unordered_map<c10::OperatorHandle, c10::RegistrationHandleRAII> kernels;
};

}  // namespace

DispatchHook::DispatchHook() {
  Registrations& all = Registrations::instance();
  const std::lock_guard lock(all.mutex);
  ++all.hooks;
}

DispatchHook::~DispatchHook() {  // NOLINT(bugprone-exception-escape): the instance is there
  Registrations& all = Registrations::instance();
  const std::lock_guard lock(all.mutex);
  if (--all.hooks == 0) all.kernels.clear();
}

void DispatchHook::cover(const c10::OperatorHandle& op) {
  Registrations& all = Registrations::instance();
  if (all.fallback) return;
  const std::lock_guard lock(all.mutex);
  if (all.kernels.contains(op)) return;
  all.kernels.emplace(op, all.dispatcher.registerImpl(op.operator_name(), aten::kBelowAutograd,
                                                      all.kernel, std::nullopt, nullptr, "pliant"));
}

}  // namespace pliant::capture
