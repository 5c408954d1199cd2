// Torch's C functions. Most reach the dispatcher, where the recorder sees them.
#include "aten/mode.h"
#include "capture/record/writes.h"
#include "python/cpython/lock.h"
#include "python/models/models.h"
#include "python/models/settings.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Recorder;
using capture::Traced;

/// Whether it raises depends on more than the guards say, so the program may not catch the error.
object run_op(NativeCall& call) {
  call.expose(Depth::Data);
  try {
    return call.run();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_RuntimeError) || error.matches(PyExc_IndexError))
      throw std::runtime_error(py::str(error.value()).cast<std::string>());
    throw;
  }
}

object run_operator(NativeCall& call) {
  if (std::ranges::any_of(keys_of(call.operands), is_tensor_proxy))
    throw capture::Refusal("it passes a jagged tensor to an operator of torch.ops");
  const Untraced untraced;
  static const handle has_effect = import_name("pliant._shims.operators", "has_declared_effect");
  if (has_effect(call.callee).cast<bool>())
    throw capture::Refusal("it calls an operator that is declared to have side effects");
  const CaptureLock::Loan loan;
  return run_op(call);
}

const Traced& traced_receiver(NativeCall& call) {
  const Traced* traced =
      is_tensor(call[0]) ? Traced::of(THPVariable_Unpack(call[0].ptr())) : nullptr;
  if (traced == nullptr) refuse(call);
  return *traced;
}

/// The layout of a reshape shows whether it copied.
object read_layout(NativeCall& call) {
  if (is_tensor(call[0]) && aten::is_transformed(THPVariable_Unpack(call[0].ptr()))) {
    static const handle unwrap = import_name("torch._C._functorch", "get_unwrapped");
    at::Tensor inner = THPVariable_Unpack(call[0].ptr());
    while (aten::is_transformed(inner))
      inner = THPVariable_Unpack(unwrap(steal(THPVariable_Wrap(inner))).ptr());
    capture::settle_aliases(call.observer.recorder(), *Traced::of(inner)->window().memory);
    return run_op(call);
  }
  const Traced& traced = traced_receiver(call);
  Recorder& recorder = call.observer.recorder();
  if (traced.window().memory->imitates != nullptr) refuse(call);
  capture::settle_aliases(recorder, *traced.window().memory);
  // Symbolic strides are right only where there are elements.
  if (call.name != "stride" || traced.wrapping() != nullptr ||
      !recorder.facts().guard(eq(product(traced.window().sizes), 0)))
    return run_op(call);
  for (const Expr size : traced.window().sizes) recorder.facts().specialize(size);
  return steal(THPVariable_Wrap(traced.example())).attr("stride")(*call.from(1), **call.keywords);
}

object storage_offset(NativeCall& call) {
  static const handle query = lookup(as_type(THPVariableClass), "storage_offset");
  const capture::Window& window = traced_receiver(call).window();
  if (window.memory->aliases || window.memory->imitates != nullptr) refuse(call);
  Recorder& recorder = call.observer.recorder();
  capture::settle_aliases(recorder, *window.memory);
  Expr offset = window.layout.offset;
  if (window.memory->input >= 0) {
    const object input =
        steal(THPVariable_Wrap(recorder.inputs().tensors()[window.memory->input].traced));
    offset =
        offset +
        expression_of(read_of_real_tensor(call.state, input, query, ".storage_offset()")).value();
  }
  return to_python(offset);
}

/// This one asks for the tensor's dispatch key, and does not know a traced tensor's.
object new_tensor(NativeCall& call) {
  static const handle tensor = import_name("torch", "tensor");
  py::dict keywords = steal(PyDict_Copy(call.keywords.ptr()));
  for (const char* name : {"dtype", "device"}) {
    if (!keywords.contains(name) || keywords[name].is_none()) keywords[name] = call[0].attr(name);
  }
  return follow_call(call.observer, tensor, call.from(1), keywords);
}

/// A call that starts without gradients is captured whatever would watch them.
object set_grad_enabled(NativeCall& call) {
  const object result = call.run();
  const aten::Mode mode = aten::Mode::current();
  if (mode.grad && mode.autograd_obstacle() != nullptr)
    throw capture::Refusal(mode.autograd_obstacle());
  return result;
}

}  // namespace

void add_torch_models(Models& models) {
  const auto add = [&](const std::string& owner, std::initializer_list<const char*> names,
                       const Model& model) {
    for (const char* name : names) models[owner + "." + name] = model;
  };
  const Model refused = [](NativeCall& call) -> object { refuse(call); };

  add("torch._C._VariableFunctionsClass", {"frombuffer", "_from_blob", "asarray"}, refused);
  for (const char* owner :
       {"torch._C._VariableFunctionsClass", "torch._C.TensorBase", "torch._C._nn",
        "torch._C._linalg", "torch._C._special", "torch._C._fft", "torch._C._nested"}) {
    models[std::string(owner) + ".*"] = run_op;
  }
  models["torch.ops.call"] = run_operator;
  // These see or change more of a tensor than its values and sizes.
  add("torch._C.TensorBase",
      {"_dtensor__new__", "apply_", "map_", "map2_", "data_ptr", "const_data_ptr",
       "untyped_storage", "set_", "is_set_to", "_is_view", "_use_count", "_fix_weakref",
       "_view_func", "_view_func_unsafe", "_rev_view_func_unsafe", "record_stream", "is_pinned",
       "pin_memory"},
      refused);
  add("torch._C.TensorBase", {"stride", "is_contiguous"}, read_layout);
  for (const char* owner : {"torch._C.TensorBase", "torch._C._VariableFunctionsClass"}) {
    add(owner, {"is_conj", "is_neg"}, [](NativeCall& call) {
      if (traced_receiver(call).window().memory->imitates != nullptr) refuse(call);
      return call.run();
    });
  }
  models["torch._C.TensorBase.storage_offset"] = storage_offset;
  models["torch._C.TensorBase.new_tensor"] = new_tensor;
  models["torch._C._VariableFunctionsClass._nested_tensor_from_mask_left_aligned"] =
      by_shim("pliant._shims.layers", "is_left_aligned");

  models["torch._C.*"] = ChangedSettings::read;
  const auto add_setter = [&](const std::string& setter, const std::string& getter) {
    const handle read = import_name("torch._C", getter.c_str());
    models["torch._C." + setter] = [read](NativeCall& call) {
      return ChangedSettings::write(call, read);
    };
  };
  add_setter("set_autocast_dtype", "get_autocast_dtype");
  for (const std::string backend : {"cudnn", "flash", "math", "mem_efficient", "overrideable"})
    add_setter("_set_sdp_use_" + backend, "_get_" + backend + "_sdp_enabled");
  models["torch._C._set_grad_enabled"] = set_grad_enabled;
  // The mode that a call starts in is guarded, and the recorder undoes changes to it.
  add("torch._C",
      {"is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype", "is_autocast_enabled",
       "set_autocast_enabled", "set_autocast_cache_enabled", "autocast_increment_nesting",
       "autocast_decrement_nesting", "clear_autocast_cache", "_is_any_autocast_enabled",
       "is_autocast_cache_enabled", "_get_tracing_state", "_is_tracing",
       "_are_functorch_transforms_active", "_len_torch_dispatch_stack", "_log_api_usage_once"},
      just_run);
  add("torch._C",
      {"_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"},
      exposing(Depth::Top));
  add("torch._C", {"_infer_size", "_group_tensors_by_device_and_dtype"}, exposing(Depth::Data));
  add("class", {"torch.device", "torch.finfo", "torch.iinfo"}, exposing(Depth::Data));
}

}  // namespace pliant::python
