#pragma once

#include "aten/mode.h"

namespace pliant::capture {

/// While it lives, this thread's ops come to capture's kernels. It then restores the thread-local
/// state that a program can change, since the program may have been stopped halfway.
class ThreadState {
 public:
  ThreadState();
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;
  ~ThreadState();

  /// This thread's keys, with or without those that lead to capture.
  static c10::impl::LocalDispatchKeySet keys(bool is_capturing);

  /// What changes while it lives is not restored: it is for code that runs once, for real.
  class Lasting {
   public:
    explicit Lasting(ThreadState& state);
    Lasting(const Lasting&) = delete;
    Lasting& operator=(const Lasting&) = delete;
    ~Lasting();

   private:
    ThreadState& state_;
    bool keeps_grad_mode_;  // unless the program has set its own, and will set it back
    bool keeps_function_modes_;
    bool keeps_hooks_;
  };

  [[nodiscard]] aten::AttentionBackends attention_on_entry() const { return attention_; }

  /// These nest.
  void enter_inference_mode(bool enabled);
  void leave_inference_mode();
  /// Notes that torch.func has entered or left the level of forward-mode gradients, of which a
  /// process has one.
  void set_has_dual_level(bool has) { has_dual_level_ = has; }
  [[nodiscard]] bool has_dual_level() const { return has_dual_level_; }
  /// Leaves the inference modes and the transforms that the program has been stopped in.
  void unwind();

  /// Whether the caller has saved-tensor hooks. They see nothing of the capture.
  [[nodiscard]] bool packs_saved_tensors() const { return !saved_tensor_hooks_.stack.empty(); }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  using Hooks = at::SavedTensorDefaultHooks;

  c10::impl::ForceDispatchKeyGuard keys_{keys(true)};
  c10::AutogradState autograd_ = c10::AutogradState::get_tls_state();
  Functions functions_ = Functions::get_state();
  int64_t function_modes_ = Functions::stack_len();
  at::impl::TorchFunctionDisabledState disabled_functions_ = Functions::get_disabled_state();
  ir::ByDevice<ir::Autocast> autocast_ = aten::current_autocast();
  aten::AttentionBackends attention_ = aten::Mode::current().attention;
  bool autocast_caches_ = at::autocast::is_autocast_cache_enabled();
  at::impl::SavedTensorDefaultHooksTLS saved_tensor_hooks_ = Hooks::get_tls_state();
  std::shared_ptr<const at::functorch::FuncTorchTLSBase> transforms_ =
      at::functorch::getCopyOfFuncTorchTLS();
  bool has_dual_level_ = false;
  int autocast_depth_;
  bool began_in_inference_mode_ = c10::InferenceMode::is_enabled();
  std::vector<std::unique_ptr<c10::InferenceMode>> inference_modes_;
};

}  // namespace pliant::capture
