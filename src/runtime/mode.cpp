#include "runtime/mode.h"

#include "runtime/gathered_views.h"

namespace pliant::runtime {

Mode Mode::current() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const bool hooked =
      autograd.get_grad_mode() && !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  const bool autocast = !keys.excluded_.has(c10::DispatchKey::AutocastCPU);
  return {keys.included_.remove(kWatchesWrites),
          keys.excluded_.remove(kWatchesWrites),
          autograd.get_grad_mode(),
          autograd.get_inference_mode(),
          hooked || at::impl::PythonTorchFunctionTLS::stack_len() > 0,
          c10::get_default_dtype_as_scalartype(),
          autocast ? at::autocast::get_autocast_dtype(at::kCPU) : at::ScalarType::Undefined};
}

const char* Mode::obstacle() const {
  if (intercepted) return "a torch-function mode or a saved-tensor hook is active";
  if (!(included - c10::default_included_set).empty())
    return "a dispatch mode, a tracer or a torch.func transform is active";
  return nullptr;
}

std::string Mode::to_string() const {
  const char* gradients = grad ? "grad mode" : "no_grad";
  return c10::str(
      inference ? "inference_mode" : gradients, ", default dtype ", default_dtype,
      autocast_dtype == at::ScalarType::Undefined ? "" : c10::str(", autocast to ", autocast_dtype),
      obstacle() != nullptr ? c10::str(", ", obstacle()) : "");
}

}  // namespace pliant::runtime
