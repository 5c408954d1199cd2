// Torch's thread-local and global state, and how a trace is kept true to it.
//
// `Mode` holds what can change a trace. The rest is left out, for these reasons:
//
// - Flush-denormal, the number of threads, the precision of float32 and of reduced-precision sums,
//   and the NNPACK and quantization engines: torch's kernels read them as a plan runs. Generated
//   kernels run on the same threads, under the same floating-point flags, and in full precision.
// - Whether nondeterminism only warns, and `set_warn_always`: read by library calls as they run.
// - The order of the attention back ends, the finer settings of cuDNN, cuBLAS, MIOpen and linear
//   algebra, whether the backward uses threads, and the current stream: likewise.
// - The current GPU: a trace that uses one tests that itself, so that no other starts CUDA.
// - The Python dispatcher, functionalization, tracers and torch.func: each sets a dispatch key, and
//   so is an obstacle. The default device is a torch-function mode.
// - A ban on saved-tensor hooks: a program that installs any is not captured.
// - The level and the switch of forward-mode AD: they matter only to a tensor with a tangent, and
//   no plan admits one. Nor does one admit sparse tensors, whose checks have a switch.
// - View replay: it changes how a view's backward is written, and not its value.
// - Autocast's cached casts and its depth: a plan casts the current values.
// - Whether `.grad` must have its tensor's layout, DTensor's implicit replication, and the autocast
//   dtypes of yet other devices: few programs read them, so each read gets a guard of its own, as
//   does any setting that the program itself asks for. See python/models/settings.h.
// - The random generator: a plan draws from it as eager does.
// - Profiler callbacks and debug information: they only watch.
#pragma once

#include "aten/devices.h"

namespace pliant::aten {

/// Which of them may be used.
struct AttentionBackends {
  bool flash, math, efficient, cudnn;
  friend bool operator==(AttentionBackends, AttentionBackends) = default;
};

struct Mode {
  c10::DispatchKeySet included;
  c10::DispatchKeySet excluded;
  bool grad;
  bool inference;
  int64_t function_modes;      // the front end guards which they are
  uint8_t disabled_functions;  // at::impl::TorchFunctionDisabledState
  bool has_node_hooks;
  bool has_saved_tensor_hooks;
  bool detects_anomalies;
  at::ScalarType default_dtype;
  ir::ByDevice<ir::Autocast> autocast;
  bool autocast_caches;
  bool deterministic;
  bool fills_empty_tensors;
  AttentionBackends attention;
  bool mkldnn;
  bool cudnn;

  static Mode current();
  /// Why nothing can be captured in this mode, or null.
  [[nodiscard]] const char* obstacle() const;
  /// Why nothing can be captured while gradients are on, or null.
  [[nodiscard]] const char* autograd_obstacle() const;
  /// It names only the settings that are not torch's defaults, besides grad mode and the dtype.
  [[nodiscard]] std::string to_string() const;
  friend bool operator==(const Mode&, const Mode&) = default;
};

}  // namespace pliant::aten
