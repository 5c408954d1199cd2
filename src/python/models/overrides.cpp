// Torch-function modes, and the switches of `__torch_function__`. A handler is Python like any
// other, so it is observed, and what it calls is captured.

#include "python/values/overrides.h"

#include "python/models/models.h"

namespace pliant::python {

void add_override_models(Models& models) {
  // The modes that a call starts in are guarded, and ThreadState undoes changes to them.
  for (const std::string name :
       {"_len_torch_function_stack", "_get_function_stack_at", "_push_on_torch_function_stack",
        "_pop_torch_function_stack", "_is_torch_function_mode_enabled",
        "_is_torch_function_enabled", "_is_torch_function_all_disabled"})
    models["torch._C." + name] = just_run;
  for (const std::string name : {"DisableTorchFunction", "DisableTorchFunctionSubclass"})
    models["class.torch._C." + name] = models["torch._C." + name + ".*"] = just_run;
  models["pliant._C.has_watching_mode"] = models["pliant._C.is_symbolic"] = just_run;
  const char* const shims = "pliant._shims.subclasses";
  models["torch._C._disabled_torch_function_impl"] = by_shim(shims, "call_without_handlers");
  models["torch.device.__enter__"] = by_shim(shims, "enter_device");
  models["torch.device.__exit__"] = by_shim(shims, "leave_device");

  // These models do a function's work in another way. A handler must see the function itself first,
  // and comes back to the model when it calls that.
  const auto yield_to_handlers = [&](const std::string& owner,
                                     std::initializer_list<const char*> names) {
    for (const char* name : names) {
      Model& model = models.at(owner + "." + name);
      model = [own = model, plain = models.at(owner + ".*")](NativeCall& call) {
        return is_any_overridden(call.operands, call.keywords) ? plain(call) : own(call);
      };
    }
  };
  yield_to_handlers("torch._C._VariableFunctionsClass",
                    {"tensor", "as_tensor", "var", "std", "var_mean", "std_mean", "dropout",
                     "dropout_", "batch_norm", "istft", "_pad_packed_sequence"});
  yield_to_handlers("torch._C.TensorBase",
                    {"tolist", "numpy", "new", "new_tensor", "stride", "is_contiguous",
                     "storage_offset", "retain_grad", "var", "std"});
  yield_to_handlers("torch._C._nn", {"one_hot", "pad", "scaled_dot_product_attention"});
}

}  // namespace pliant::python
