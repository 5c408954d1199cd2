// Autograd's C functions, and those that pliant's shims call.
#include "capture/autograd/inner_backward.h"
#include "python/models/models.h"
#include "python/state/adopt.h"
#include "python/state/gradients.h"
#include "python/state/identity.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {
namespace {

using capture::Refusal;

object apply_function(NativeCall& call) {
  const handle type =
      PyCFunction_Check(call.callee.ptr()) ? PyCFunction_GET_SELF(call.callee.ptr()) : call[0];
  pin(call.state, type);
  if (const handle shim = shim_for(call.observer, type))
    return follow_call(call.observer, shim, call.from(call[0].is(type) ? 1 : 0), call.keywords);
  const auto refuse_jagged = [](handle values) {
    if (std::ranges::any_of(
            PyTuple_Check(values.ptr()) ? keys_of(values) : std::vector{borrow(values)},
            is_tensor_proxy))
      throw Refusal("an autograd.Function or a module's backward hook meets a jagged tensor");
  };
  refuse_jagged(call.operands);
  object result = call.run();
  refuse_jagged(result);
  call.observer.user_backwards().add_function(result);
  return result;
}

object retain_grad(NativeCall& call) {
  if (aten::is_transformed(THPVariable_Unpack(call[0].ptr()))) refuse(call);
  if (!THPVariable_Unpack(call[0].ptr()).requires_grad()) return call.run();
  call.observer.user_backwards().retain_gradient(call[0]);
  return py::none();
}

Tensors traced_tensors(handle tuple) {
  Tensors tensors;
  for (const object& item : keys_of(tuple)) {
    if (!is_tensor(item) || capture::Traced::of(THPVariable_Unpack(item.ptr())) == nullptr)
      throw Refusal("it passes " + describe(item) + " to a backward");
    tensors.push_back(THPVariable_Unpack(item.ptr()));
  }
  return tensors;
}

/// `differentiate(outputs, tangents, retains, creates, targets)` gives each target with its
/// gradient.
object differentiate(NativeCall& call) {
  if (call.observer.recorder().thread_state().packs_saved_tensors())
    throw Refusal("it runs a backward while saved-tensor hooks are active");
  if (aten::is_transforming()) throw Refusal("it runs a backward of its own inside torch.func");
  if (call.observer.user_backwards().has_hooks())
    throw Refusal("it adds a hook or retains a gradient, and then runs a backward");
  const Tensors tangents = traced_tensors(call[1]);
  capture::InnerBackward backward(call.observer.recorder(), traced_tensors(call[0]),
                                  traced_tensors(call[4]));
  const auto is_input = [&](const at::Tensor& x) {
    return call.observer.recorder().inputs().contains(x);
  };
  for (const at::Tensor& input : backward.inputs()) {
    const object traced = steal(THPVariable_Wrap(input));
    const auto [is_leaf, is_watched] = history_of(call.state, traced);
    const auto may_lie_behind = [&](const at::Tensor& x) {
      return !x.is_same(input) && is_input(x);
    };
    if (is_watched) throw Refusal("its backward comes to an input that has hooks");
    if (!is_leaf &&
        (py::len(call[4]) == 0 || std::ranges::any_of(backward.targets(), may_lie_behind)))
      throw Refusal("its backward goes on into the history of an input");
    guard_distinct(call.state, traced);
  }
  Tensors gradients;
  const bool retains = call[2].cast<bool>();
  const bool creates = call[3].cast<bool>();
  try {
    const py::gil_scoped_release release;
    gradients = backward.run(tangents, retains, creates);
  } catch (python_error& error) {
    error.restore();
    throw py::error_already_set();
  }
  py::list pairs;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const object target = steal(THPVariable_Wrap(backward.targets()[i]));
    guard_distinct(call.state, target);
    pairs.append(py::make_tuple(target, steal(THPVariable_Wrap(gradients[i]))));
  }
  return std::move(pairs);
}

/// The tensors in a result that is one, or is made of tuples, lists and dicts.
Tensors tensors_within(const object& result) {
  Tensors tensors;
  std::unordered_set<PyObject*> seen;
  for (std::vector<object> pending = {result}; !pending.empty();) {
    const object value = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(value.ptr()).second) continue;
    if (is_tensor(value)) {
      tensors.push_back(THPVariable_Unpack(value.ptr()));
    } else if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
      for (Py_ssize_t i = 0; i < Py_SIZE(value.ptr()); ++i)
        pending.push_back(borrow(PySequence_Fast_GET_ITEM(value.ptr(), i)));
    } else if (PyDict_Check(value.ptr())) {
      for (const auto& item : py::reinterpret_borrow<py::dict>(value))
        pending.push_back(borrow(item.second));
    }
  }
  return tensors;
}

/// `run_checkpoint(function, arguments, keywords, repeats_draws, keeps_products)`, of which the
/// last is a function to ask.
object run_checkpoint(NativeCall& call) {
  capture::Recorder& recorder = call.observer.recorder();
  if (recorder.thread_state().packs_saved_tensors() || aten::is_transforming())
    throw Refusal("it has a checkpoint under saved-tensor hooks or inside torch.func");
  const std::vector<Change> before = call.state.writes.changes();
  recorder.checkpoints().begin();
  object result = follow_call(call.observer, call[0], borrow(call[1]), borrow(call[2]));
  const bool keeps_products =
      follow_call(call.observer, call[4], py::tuple(), py::dict()).cast<bool>();
  recorder.checkpoints().end(tensors_within(result), call[3].cast<bool>(), keeps_products);
  const auto same = [](const Change& a, const Change& b) {
    return a.target.is(b.target) && identical(a.contents, b.contents);
  };
  if (!std::ranges::equal(before, call.state.writes.changes(), same))
    throw Refusal("a checkpoint changes Python state, which eager would do again in the backward");
  return result;
}

}  // namespace

void add_autograd_models(Models& models) {
  // For a shim whose values, and not only whose path, depend on that.
  models["pliant._C.needs_grad_mode"] = [](NativeCall& call) -> object {
    call.state.asked.of_autograd = true;
    return py::none();
  };
  models["Function.apply"] = models["torch._C._FunctionBase.apply"] = apply_function;
  models["torch._C._FunctionBase.name"] = just_run;
  models["torch._C._FunctionBase.register_hook"] = [](NativeCall& call) {
    static const handle hook_handle = import_name("pliant._shims.hooks", "add");
    return follow_call(call.observer, hook_handle,
                       py::make_tuple(call.observer.user_backwards().hooks_after(call[0]), call[1]),
                       {});
  };
  models["torch._C.TensorBase.retain_grad"] = retain_grad;
  models["pliant._C.hooks_on"] = [](NativeCall& call) {
    return call.observer.user_backwards().hooks_on(call[0]);
  };
  models["pliant._C.enter_inference_mode"] = [](NativeCall& call) {
    call.observer.recorder().thread_state().enter_inference_mode(call[0].cast<bool>());
    return py::none();
  };
  models["pliant._C.leave_inference_mode"] = [](NativeCall& call) {
    call.observer.recorder().thread_state().leave_inference_mode();
    return py::none();
  };
  models["pliant._C.differentiate"] = differentiate;
  models["pliant._C.warm_up"] = [](NativeCall& call) -> object {
    throw WarmUp(call[0].cast<std::string>());
  };
  models["pliant._C.run_checkpoint"] = run_checkpoint;
  models["pliant._C.refuse"] = [](NativeCall& call) -> object {
    throw Refusal(call[0].cast<std::string>());
  };
}

}  // namespace pliant::python
