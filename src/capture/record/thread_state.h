#pragma once

#include "aten/torch.h"

namespace pliant::capture {

/// While it lives, this thread's ops come to capture's kernels. It then restores torch's
/// thread-local state, whatever a program that was stopped halfway has left there.
class ThreadState {
 public:
  ThreadState();
  ThreadState(const ThreadState&) = delete;
  ThreadState& operator=(const ThreadState&) = delete;
  ~ThreadState();

  /// This thread's keys, with or without those that lead to capture.
  static c10::impl::LocalDispatchKeySet keys(bool is_capturing);

  /// These nest.
  void enter_inference_mode(bool enabled);
  void leave_inference_mode();
  void leave_inference_modes();

 private:
  at::ThreadLocalStateGuard saved_{at::ThreadLocalState()};
  // That does not cover these.
  bool autocast_caches_ = at::autocast::is_autocast_cache_enabled();
  int autocast_depth_;
  bool began_in_inference_mode_ = c10::InferenceMode::is_enabled();
  std::vector<std::unique_ptr<c10::InferenceMode>> inference_modes_;
};

}  // namespace pliant::capture
