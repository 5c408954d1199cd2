// The dispatch keys that pliant borrows, which torch leaves free.
#pragma once

#include "aten/torch.h"

namespace pliant::aten {

/// Capture enters the dispatcher twice. Above autograd it keeps some ops whole; below, it records.
constexpr c10::DispatchKey kAboveAutograd = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKey kBelowAutograd = c10::DispatchKey::Fake;

/// For a front end that watches ops: Python for writes to jagged views, and C++ to defer them. A
/// process has only one front end. Including this key changes no op's meaning.
constexpr c10::DispatchKey kFrontendKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// The keys that come after this one.
inline c10::DispatchKeySet keys_after(c10::DispatchKeySet keys, c10::DispatchKey key) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

/// Library calls in a plan were recorded below autograd and autocast, and run there.
class BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

/// Has every call of an operator pass through a kernel just before its device's, for good. That
/// catches eager's calls too, which nothing else sees.
template <c10::BoxedKernel::BoxedKernelFunction_withDispatchKeys* kKernel>
void intercept(const c10::OperatorHandle& op) {
  // Never destroyed: removing a kernel is not safe while another thread calls the operator.
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  registrations->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::DispatchKey::BackendSelect,
      c10::KernelFunction::makeFromBoxedFunction<kKernel>(), std::nullopt, nullptr, "pliant"));
}

/// Goes on from such a kernel.
inline void call_device_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               Stack* stack) {
  op.redispatchBoxed(keys_after(keys, c10::DispatchKey::BackendSelect), stack);
}

}  // namespace pliant::aten
