#include "capture/record/thread_state.h"

#include "aten/keys.h"
#include "capture/record/facts.h"

namespace pliant::capture {
namespace {

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

void prepare_autograd() {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  state.set_view_replay_enabled(true);      // or the backward of a write to a view uses as_strided
  state.set_multithreading_enabled(false);  // or a GPU's backward runs where nothing records it
}

}  // namespace

c10::impl::LocalDispatchKeySet ThreadState::keys(bool is_capturing) {
  constexpr c10::DispatchKeySet kHooked({aten::kAboveAutograd, aten::kBelowAutograd});
  constexpr c10::DispatchKeySet kPython(c10::DispatchKey::Python);
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = is_capturing ? keys.included_ | kHooked : keys.included_ - kHooked;
  keys.excluded_ = is_capturing ? keys.excluded_ | kPython : keys.excluded_ - kPython;
  return keys;
}

ThreadState::ThreadState() : autocast_depth_(autocast_depth()) {
  prepare_autograd();
  Hooks::set_tls_state({});
}

// NOLINTNEXTLINE(bugprone-exception-escape): both devices have autocast
ThreadState::~ThreadState() {
  unwind();
  Hooks::set_tls_state(saved_tensor_hooks_);
  c10::AutogradState::set_tls_state(autograd_);
  Functions::set_state(functions_);
  aten::set_autocast(autocast_);
  at::autocast::set_autocast_cache_enabled(autocast_caches_);
  while (autocast_depth() > autocast_depth_) at::autocast::decrement_nesting();
}

ThreadState::Lasting::Lasting(ThreadState& state)
    : state_(state),
      keeps_grad_mode_(at::GradMode::is_enabled() == state.autograd_.get_grad_mode()),
      keeps_function_modes_(Functions::stack_len() == state.function_modes_ &&
                            Functions::get_disabled_state() == state.disabled_functions_),
      keeps_hooks_(Hooks::get_tls_state().stack.empty()) {
  if (keeps_hooks_) Hooks::set_tls_state(state.saved_tensor_hooks_);
}

ThreadState::Lasting::~Lasting() {
  // New hooks stay in sight too, so that the capture ends in another mode, and is refused.
  if (keeps_hooks_) {
    const size_t before =
        std::exchange(state_.saved_tensor_hooks_, Hooks::get_tls_state()).stack.size();
    if (before == state_.saved_tensor_hooks_.stack.size()) Hooks::set_tls_state({});
  }
  if (keeps_grad_mode_) state_.autograd_.set_grad_mode(at::GradMode::is_enabled());
  if (!keeps_function_modes_) return;
  state_.functions_ = Functions::get_state();
  state_.function_modes_ = Functions::stack_len();
  state_.disabled_functions_ = Functions::get_disabled_state();
}

void ThreadState::enter_inference_mode(bool enabled) {
  if (!enabled && began_in_inference_mode_)
    throw Refusal("it leaves the inference_mode that it was called in");
  inference_modes_.push_back(std::make_unique<c10::InferenceMode>(enabled));
  prepare_autograd();
}

void ThreadState::leave_inference_mode() {
  if (!inference_modes_.empty()) inference_modes_.pop_back();
}

void ThreadState::unwind() {
  while (!inference_modes_.empty()) inference_modes_.pop_back();
  if (std::exchange(has_dual_level_, false)) torch::autograd::ForwardADLevel::release_idx(0);
  at::functorch::setFuncTorchTLS(transforms_);
  for (const c10::DispatchKey key : {c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                     c10::DispatchKey::FuncTorchDynamicLayerBackMode})
    c10::impl::tls_set_dispatch_key_included(key, false);
}

}  // namespace pliant::capture
