#include "capture/dispatch_hook.h"

#include "capture/record/traced.h"
#include "runtime/autograd/answers.h"

namespace pliant::capture {
namespace {

static_assert(kBelowAutograd == runtime::Answers::kKey);

void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  runtime::Answers* answers = runtime::Answers::current();
  answers != nullptr ? answers->serve(op, keys, *stack) : below_autograd(op, keys, stack);
}

struct Entrance {
  static Entrance& instance() {
    static auto* const entrance = new Entrance;  // never destroyed: other threads may outlive exit
    return *entrance;
  }

  Entrance() {
    if (!dispatcher.hasBackendFallbackForDispatchKey(kBelowAutograd))
      fallback.emplace(dispatcher.registerFallback(kBelowAutograd, kernel, "pliant"));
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
  Entrance& entrance = Entrance::instance();
  const std::lock_guard lock(entrance.mutex);
  ++entrance.captures;
}

void drop_capture() {
  Entrance& entrance = Entrance::instance();
  const std::lock_guard lock(entrance.mutex);
  if (--entrance.captures == 0) entrance.kernels.clear();
}

void open_entrance(const c10::OperatorHandle& op) {
  Entrance& entrance = Entrance::instance();
  if (entrance.fallback) return;
  const std::lock_guard lock(entrance.mutex);
  if (entrance.kernels.contains(op)) return;
  entrance.kernels.emplace(
      op, entrance.dispatcher.registerImpl(op.operator_name(), kBelowAutograd, entrance.kernel,
                                           std::nullopt, nullptr, "pliant"));
}

}  // namespace pliant::capture
