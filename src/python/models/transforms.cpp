// torch.func. Its transforms wrap traced tensors as they do any, and capture sees the ops that come
// out beneath them. So these functions only change what ThreadState puts back.

#include "aten/tensors.h"
#include "python/models/models.h"
#include "python/state/adopt.h"

namespace pliant::python {
namespace {

/// Runs torch's engine on the graph of a transform, whose leaves are that transform's wrappers.
object run_engine(NativeCall& call) {
  static const handle engine = import_name("torch.autograd", "Variable");
  call.expose(Depth::Data);
  return call_plainly(engine.attr("_execution_engine").attr("run_backward"), call.operands,
                      call.keywords);
}

Model setting_dual_level(bool enters) {
  return [enters](NativeCall& call) {
    if (!aten::is_transforming()) refuse(call);
    object result = call.run();
    call.observer.recorder().thread_state().set_has_dual_level(enters);
    return result;
  };
}

/// `make_class(name, base, attributes)`, without its metaclass's `__init__`.
object make_class(NativeCall& call) {
  pin(call.state, call[1]);
  py::dict attributes = steal(PyDict_Copy(call[2].ptr()));
  attributes[kBornMark] = true;
  const py::tuple arguments = py::make_tuple(call[0], py::make_tuple(call[1]), attributes);
  return steal(PyType_Type.tp_new(type_of(call[1]), arguments.ptr(), nullptr));
}

}  // namespace

void add_transform_models(Models& models) {
  const std::string functorch = "torch._C._functorch.";
  models[functorch + "*"] = just_run;
  for (const char* name : {"_func_increment_nesting", "_set_dynamic_layer_keys_included",
                           "_set_vmap_fallback_enabled", "_set_vmap_fallback_warning_enabled"})
    models[functorch + name] = [](NativeCall& call) -> object { refuse(call); };
  for (const char* transform : {"Grad", "Jvp", "Vmap"})
    models[c10::str("class.", functorch, "C", transform, "InterpreterPtr")] = just_run;
  for (const char* name : {"get_disabled_error_message", "disable", "enable"})
    models[std::string("torch._C._autograd._saved_tensors_hooks_") + name] = just_run;
  models["torch._C._is_fwd_grad_enabled"] = models["torch._C._set_fwd_grad_enabled"] = just_run;
  models["torch._C._enter_dual_level"] = setting_dual_level(true);
  models["torch._C._exit_dual_level"] = setting_dual_level(false);
  models["pliant._C.run_engine"] = run_engine;
  models["pliant._C.make_class"] = make_class;
}

}  // namespace pliant::python
