#include "python/effects/user_backwards.h"

#include <torch/csrc/PyInterpreter.h>

#include "capture/autograd/autograd.h"
#include "python/cpython/releases.h"
#include "python/state/adopt.h"

namespace pliant::python {
namespace {

using capture::Refusal;

THPFunction* context_of(const runtime::NodePtr& node) {
  const object owner = node ? python_object_of(node) : object();
  return owner && is_a(owner, &THPFunctionType) ? reinterpret_cast<THPFunction*>(owner.ptr())
                                                : nullptr;
}

object shim(PythonState& state, const char* name, const object& held) {
  const object function = py::module_::import("pliant._shims.autograd").attr(name);
  pin(state, function);
  return steal(PyMethod_New(function.ptr(), held.ptr()));
}

py::tuple wrap(const Tensors& tensors) {
  py::tuple wrapped(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) wrapped[i] = steal(THPVariable_Wrap(tensors[i]));
  return wrapped;
}

at::Tensor unwrap(handle value) {
  return value.is_none() ? at::Tensor() : THPVariable_Unpack(value.ptr());
}

/// The engine carries this kind of error to whoever called `backward`.
[[noreturn]] void rethrow(py::error_already_set& error) {
  error.restore();
  python_error carried;
  carried.persist();
  throw std::move(carried);  // NOLINT(misc-throw-by-value-catch-by-reference): it holds the error
}

}  // namespace

void UserBackwards::add_function(handle result) {
  for (const object& output :
       PyTuple_Check(result.ptr()) ? keys_of(result) : std::vector{borrow(result)}) {
    // A transform runs the backward of its own level inside the call, if at all.
    const bool is_traced = is_tensor(output) && !aten::is_transformed(unwrap(output));
    THPFunction* context = is_traced ? context_of(unwrap(output).grad_fn()) : nullptr;
    const handle owner = reinterpret_cast<PyObject*>(context);
    if (!owner || std::ranges::any_of(
                      nodes_, [&](const auto& entry) { return entry.second.context.is(owner); }))
      continue;
    if (sets_gradient_dtypes(*context))
      throw Refusal("an autograd.Function sets the dtype of its gradients");
    capture::Stages::GradInputs grad_inputs;
    for (const torch::autograd::VariableInfo& info : context->output_info) {
      auto& grad_input = grad_inputs.emplace_back();
      if (info.is_empty) continue;
      grad_input = {aten::from_torch(info.scalar_type).value(), info.device};
      for (const c10::SymInt& size : info.size)
        grad_input->sizes.push_back(recorder_.expr_of(size));
    }
    nodes_[recorder_.autograd().stages.add_user_backward(node_of(*context), std::move(grad_inputs))]
        .context = borrow(owner);
  }
}

bool UserBackwards::shows_history(const at::Tensor& tensor, capture::Recorder& recorder) {
  return tensor.grad_fn() ? context_of(tensor.grad_fn()) != nullptr
                          : !tensor.requires_grad() || !recorder.inputs().contains(tensor);
}

object UserBackwards::hooks_of(Node& node) const {
  if (node.hooked_at.empty()) node.hooked_at = recorder_.frontend().where();
  return node.hooks;
}

object UserBackwards::hooks_after(handle context) {
  const auto it = std::ranges::find_if(
      nodes_, [&](const auto& entry) { return entry.second.context.is(context); });
  if (it == nodes_.end()) throw Refusal("it puts a hook on an autograd node that it did not make");
  return hooks_of(it->second);
}

object UserBackwards::hooks_on(handle tensor) {
  const at::Tensor traced = unwrap(tensor);
  if (aten::is_transformed(traced)) throw Refusal("it adds a hook inside a torch.func transform");
  if (!recorder_.autograd().stages.is_untouched(traced))
    return hooks_of(nodes_[recorder_.autograd().stages.add_hook(traced)]);
  if (!recorder_.inputs().contains(traced)) throw Refusal("it puts a hook on a leaf that it made");
  hooked_inputs_.push_back(traced);
  object hooks = py::dict();
  state_.writes.defer(shim(state_, "add_tensor_hooks", hooks), py::make_tuple(tensor));
  return hooks;
}

void UserBackwards::retain_gradient(handle tensor) {
  static const handle method = object(handle(THPVariableClass).attr("retain_grad")).release();
  pin(state_, method);
  state_.writes.defer(method, py::make_tuple(tensor));
  retains_gradients_ = true;
}

bool UserBackwards::has_hooks() const {
  return retains_gradients_ || !hooked_inputs_.empty() ||
         std::ranges::any_of(nodes_, [](const auto& entry) { return !entry.second.hooks.empty(); });
}

std::vector<UserBackwards::State> UserBackwards::states() {
  for (const at::Tensor& input : hooked_inputs_) {
    if (!recorder_.autograd().stages.is_untouched(input))
      throw Refusal("it puts a hook on an input, and then writes to that input");
  }
  std::vector<State> list;
  for (const auto& [index, entry] : nodes_) {
    if (!entry.context) {
      list.push_back({index,
                      py::make_tuple("TensorHooks", shim(state_, "run_tensor_hooks", entry.hooks),
                                     py::tuple()),
                      entry.hooked_at});
      continue;
    }
    const auto& context = *reinterpret_cast<THPFunction*>(entry.context.ptr());
    if (recorder_.autograd().stages.is_spent(node_of(context))) continue;
    Tensors saved;
    for (const torch::autograd::SavedVariable& variable : context.saved_variables)
      saved.push_back(variable.unpack(node_of(context)));
    py::list is_tensor_input;
    for (const bool flag : context.is_variable_input) is_tensor_input.append(flag);
    const object attributes =
        steal(PyDict_Copy(steal(PyObject_GenericGetDict(entry.context.ptr(), nullptr)).ptr()));
    const object held = py::make_tuple(as_object(type_of(entry.context)), attributes,
                                       entry.context.attr("needs_input_grad"), is_tensor_input,
                                       context.materialize_grads, entry.hooks);
    list.push_back({index,
                    py::make_tuple(type_of(entry.context)->tp_name,
                                   shim(state_, "run_function", held), wrap(saved)),
                    entry.hooked_at});
  }
  return list;
}

void UserBackwards::bind(runtime::UserBackward& user_backward, handle description) {
  const std::vector<object> parts = keys_of(description);
  Tensors saved;
  std::ranges::transform(keys_of(parts[2]), std::back_inserter(saved), unwrap);
  const auto function =
      std::make_shared<c10::SafePyObject>(parts[1].inc_ref().ptr(), getPyInterpreter());
  const auto call = [function](const runtime::UserBackward& node, const Tensors& gradients,
                               const Tensors& kept) {
    const py::gil_scoped_acquire gil;
    const py::cpp_function zeros([&node](size_t i) {
      const torch::autograd::InputMetadata& takes = node.input_metadata(i);
      return steal(
          THPVariable_Wrap(takes.was_default_constructed() ? at::Tensor() : takes.zeros_like()));
    });
    try {
      Tensors results;
      std::ranges::transform(
          keys_of(handle(function->ptr(getPyInterpreter()))(wrap(gradients), wrap(kept), zeros)),
          std::back_inserter(results), unwrap);
      return results;
    } catch (py::error_already_set& error) {
      rethrow(error);
    }
  };
  user_backward.bind(parts[0].cast<std::string>(), call, saved);
}

}  // namespace pliant::python
