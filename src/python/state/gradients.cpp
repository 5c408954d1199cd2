#include "python/state/gradients.h"

#include "python/state/identity.h"
#include "python/state/reads.h"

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

/// Gives an input the `.grad` of the real tensor, which gets whatever it has in the end.
void follow_gradient(PythonState& state, handle traced) {
  if (state.writes.watches_gradient(traced)) return;
  if (!history_of(state, traced).is_leaf)
    throw capture::Refusal("it uses `.grad` of an input that is no leaf");
  const object gradient = read_of_real_tensor(state, traced, gradient_query(), ".grad");
  if (!gradient.is_none())
    THPVariable_Unpack(traced.ptr()).mutable_grad() = THPVariable_Unpack(gradient.ptr());
  state.writes.watch_gradient(traced);
  guard_distinct(state, traced);
}

}  // namespace

TensorHistory history_of(PythonState& state, handle traced) {
  static PyMethodDef definition = {"history", name_history, METH_O, nullptr};
  static const handle query = PyCFunction_New(&definition, nullptr);
  const object name = read_of_real_tensor(state, traced, query, "'s history");
  const auto index =
      std::ranges::find(history_names(), name.ptr(), address) - history_names().begin();
  return {index % 2 == 1, index >= 2};
}

void before_gradient_use(PythonState& state, handle traced) {
  if (state.inputs.real_tensor(traced)) {
    follow_gradient(state, traced);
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
