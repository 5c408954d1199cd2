#pragma once

#include "aten/torch.h"

namespace pliant::runtime {

/// The outcomes of one kind of effect, in the order of the program.
template <class Entry>
struct Log {
  std::vector<Entry> entries;
  size_t next = 0;  // the entry that the attempt under way comes to next

  [[nodiscard]] bool has_next() const { return next < entries.size(); }

  /// The outcome that an earlier attempt had here, or null. If it did something else, the attempts
  /// have parted, and none of its later outcomes applies.
  const Entry* repeat(const auto& matches) {
    if (has_next() && matches(entries[next])) return &entries[next++];
    entries.erase(entries.begin() + next, entries.end());
    return nullptr;
  }

  const Entry& add(Entry entry) {
    ++next;
    return entries.emplace_back(std::move(entry));
  }

  /// Drops the entries from `first` up to the next.
  void forget_since(size_t first) {
    entries.erase(entries.begin() + first, entries.begin() + next);
    next = first;
  }
};

/// Has every call of an operator pass through a kernel just before its backend's, for good. That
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
inline void call_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
      stack);
}

}  // namespace pliant::runtime
