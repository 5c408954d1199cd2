// Autograd's C functions, and those that pliant's shims call.
#include "python/jagged.h"
#include "python/native.h"

namespace pliant::python {
namespace {

using capture::Refusal;

object apply_function(NativeCall& call) {
  const handle type =
      PyCFunction_Check(call.callee.ptr()) ? PyCFunction_GET_SELF(call.callee.ptr()) : call[0];
  call.outside.pin(type);
  const auto refuse_jagged = [](handle values) {
    if (std::ranges::any_of(
            PyTuple_Check(values.ptr()) ? keys_of(values) : std::vector{borrow(values)},
            is_layer_object))
      throw Refusal("an autograd.Function or a module's backward hook meets a jagged tensor");
  };
  refuse_jagged(call.operands);
  object result = call.run();
  refuse_jagged(result);
  call.observer.callouts().add_function(result);
  return result;
}

object retain_grad(NativeCall& call) {
  static const handle method = object(handle(THPVariableClass).attr("retain_grad")).release();
  const at::Tensor& tensor = THPVariable_Unpack(call[0].ptr());
  if (!tensor.requires_grad()) return call.run();
  call.outside.pin(method);
  call.outside.defer(method, call.operands);
  return py::none();
}

/// `run_checkpoint(function, arguments, keywords, repeats_draws)`
object run_checkpoint(NativeCall& call) {
  capture::Recorder& recorder = call.observer.recorder();
  const std::vector<Outside::Effect> before = call.outside.effects();
  recorder.begin_checkpoint();
  object result = call.observer.call(call[0], borrow(call[1]), borrow(call[2]));
  recorder.end_checkpoint(call[3].cast<bool>());
  const auto same = [](const Outside::Effect& a, const Outside::Effect& b) {
    return a.target.is(b.target) && identical(a.contents, b.contents);
  };
  if (!std::ranges::equal(before, call.outside.effects(), same))
    throw Refusal("a checkpoint changes Python state, which eager would do again in the backward");
  return result;
}

}  // namespace

void add_autograd_models(Models& models) {
  models["Function.apply"] = models["torch._C._FunctionBase.apply"] = apply_function;
  models["torch._C._FunctionBase.name"] = just_run;
  models["torch._C._FunctionBase.register_hook"] = [](NativeCall& call) {
    static const handle hook_handle = import_name("pliant._autograd", "Handle");
    return call.observer.call(
        hook_handle, py::make_tuple(call.observer.callouts().hooks_after(call[0]), call[1]), {});
  };
  models["torch._C.TensorBase.retain_grad"] = retain_grad;
  models["pliant._C.hooks_on"] = [](NativeCall& call) {
    return call.observer.callouts().hooks_on(call[0]);
  };
  models["pliant._C.run_checkpoint"] = run_checkpoint;
  models["pliant._C.refuse"] = [](NativeCall& call) -> object {
    throw Refusal(call[0].cast<std::string>());
  };
}

}  // namespace pliant::python
