#include "python/state/gradients.h"

namespace pliant::python {
namespace {

namespace autograd = torch::autograd::impl;

bool has_hooks(torch::autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

bool is_watched(const at::Tensor& tensor) {
  if (!tensor.requires_grad()) return false;
  if (!tensor.is_leaf()) return has_hooks(*tensor.grad_fn());
  const auto accumulator = autograd::try_get_grad_accumulator(tensor);
  return !autograd::hooks(tensor).empty() || autograd::post_acc_grad_hooks(tensor) != nullptr ||
         (accumulator && has_hooks(*accumulator)) || tensor.grad_dtype() != tensor.scalar_type();
}

const std::array<handle, 4>& history_names() {
  static const std::array<handle, 4> names = {
      py::str("computed").release(), py::str("a leaf").release(),
      py::str("computed, with hooks").release(), py::str("a leaf, with hooks").release()};
  return names;
}

PyObject* name_history(PyObject* /*self*/, PyObject* argument) {
  const at::Tensor& tensor = THPVariable_Unpack(argument);
  return history_names()[(tensor.is_leaf() ? 1 : 0) + (is_watched(tensor) ? 2 : 0)].inc_ref().ptr();
}

}  // namespace

TensorHistory history_of(Outside& outside, handle traced) {
  static PyMethodDef definition = {"history", name_history, METH_O, nullptr};
  static const handle query = PyCFunction_New(&definition, nullptr);
  const object name = outside.ask(traced, query, "'s history");
  const auto index =
      std::ranges::find(history_names(), name.ptr(), address) - history_names().begin();
  return {index % 2 == 1, index >= 2};
}

void before_gradient_use(Outside& outside, handle traced) {
  if (outside.real_tensor(traced)) {
    outside.follow_gradient(traced);
  } else if (const at::Tensor& tensor = THPVariable_Unpack(traced.ptr());
             !tensor.is_leaf() || capture::Traced::of(tensor) == nullptr) {
    throw capture::Refusal("it uses `.grad` of a tensor that is no leaf");
  }
}

handle gradient_query() {
  static const handle query =
      object(lookup(as_type(THPVariableClass), "grad").attr("__get__")).release();
  return query;
}

handle gradient_setter() {
  static const handle setter = import_name("pliant._shims.autograd", "set_gradient");
  return setter;
}

}  // namespace pliant::python
