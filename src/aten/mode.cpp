#include "aten/mode.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include "aten/keys.h"
#include "aten/releases.h"
#include "aten/tensors.h"

namespace pliant::aten {

Mode Mode::current() {
  using Functions = at::impl::PythonTorchFunctionTLS;
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const at::impl::SavedTensorDefaultHooksTLS& saved = at::SavedTensorDefaultHooks::get_tls_state();
  static const at::Context& context = at::globalContext();
  const bool deterministic = context.deterministicAlgorithms();
  return {.included = keys.included_.remove(kFrontendKey),
          .excluded = keys.excluded_.remove(kFrontendKey),
          .grad = autograd.get_grad_mode(),
          .inference = autograd.get_inference_mode(),
          .function_modes = Functions::stack_len(),
          .disabled_functions = static_cast<uint8_t>(Functions::get_disabled_state()),
          .has_node_hooks = has_node_creation_hooks(),
          .has_saved_tensor_hooks = !saved.stack.empty(),
          .detects_anomalies = torch::autograd::AnomalyMode::is_enabled(),
          .default_dtype = c10::get_default_dtype_as_scalartype(),
          .autocast = current_autocast(),
          .autocast_caches = at::autocast::is_autocast_cache_enabled(),
          .deterministic = deterministic,
          .fills_empty_tensors = deterministic && context.deterministicFillUninitializedMemory(),
          .attention = {context.userEnabledFlashSDP(), context.userEnabledMathSDP(),
                        context.userEnabledMemEfficientSDP(), context.userEnabledCuDNNSDP()},
          .mkldnn = context.userEnabledMkldnn(),
          .cudnn = context.userEnabledCuDNN()};
}

const char* Mode::obstacle() const {
  if (!(included - c10::default_included_set).empty())
    return "a dispatch mode, a tracer or a torch.func transform is active";
  if (has_node_hooks) return "a node creation hook is active";
  return grad ? autograd_obstacle() : nullptr;
}

const char* Mode::autograd_obstacle() const {
  return detects_anomalies ? "anomaly detection is on" : nullptr;
}

std::string Mode::to_string() const {
  const char* gradients = grad ? "grad mode" : "no_grad";
  std::string text =
      c10::str(inference ? "inference_mode" : gradients, ", default dtype ", default_dtype);
  const auto mention = [&](bool holds, const auto&... words) {
    if (holds) text += c10::str(", ", words...);
  };
  const auto mention_autocast = [&](const char* whose, ir::Autocast state, ir::DType usual) {
    mention(state.is_on || state.dtype != usual, whose,
            state.is_on ? "autocast to " : "autocast off but set to ", to_torch(state.dtype));
  };
  mention_autocast("", autocast.cpu, ir::DType::BF16);
  mention_autocast("GPU ", autocast.gpu, ir::DType::F16);
  mention(!autocast_caches, "no autocast cache");
  mention(deterministic, "deterministic algorithms");
  mention(fills_empty_tensors, "empty tensors filled");
  mention(!attention.flash, "no flash attention");
  mention(!attention.math, "no math attention");
  mention(!attention.efficient, "no efficient attention");
  mention(!attention.cudnn, "no cuDNN attention");
  mention(!mkldnn, "no mkldnn");
  mention(!cudnn, "no cuDNN");
  mention(has_saved_tensor_hooks, "saved-tensor hooks");
  mention(function_modes > 0, function_modes, " torch-function modes");
  mention(disabled_functions != at::impl::ENABLED, "__torch_function__ disabled");
  const char* cause = obstacle() != nullptr ? obstacle() : autograd_obstacle();
  mention(cause != nullptr, cause);
  return text;
}

}  // namespace pliant::aten
