#include "python/values/overrides.h"

#include "python/cpython/cpython.h"
#include "python/values/objects.h"

namespace pliant::python {
namespace {

using Functions = at::impl::PythonTorchFunctionTLS;

/// Null unless it is a tensor whose handler would be called.
handle handler_of(handle value) {
  static const handle disabled = import_name("torch._C", "_disabled_torch_function_impl");
  if (THPVariable_CheckExact(value.ptr()) || !is_tensor(value) ||
      Functions::get_disabled_state() != at::impl::ENABLED)
    return {};
  const handle handler = lookup(type_of(value), "__torch_function__");
  return handler.is(disabled) ? handle() : handler;
}

}  // namespace

std::vector<object> function_modes() {
  std::vector<object> modes;
  for (int64_t i = 0; i < Functions::stack_len(); ++i)
    modes.push_back(borrow(Functions::get_stack_at(i)->ptr(getPyInterpreter())));
  return modes;
}

bool is_overridden(handle value) {
  return at::impl::torch_function_mode_enabled() || handler_of(value);
}

bool is_any_overridden(const py::tuple& arguments, const py::dict& keywords) {
  const auto holds_one = [](handle value) {
    if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) return is_overridden(value);
    return std::ranges::any_of(keys_of(value), is_overridden);
  };
  return at::impl::torch_function_mode_enabled() ||
         std::ranges::any_of(keys_of(arguments), holds_one) ||
         std::ranges::any_of(contents_of(keywords), holds_one);
}

bool has_watching_mode() {
  return at::impl::torch_function_mode_enabled() &&
         std::ranges::any_of(function_modes(), [](const object& mode) {
           static const handle default_device = import_name("torch.utils._device", "DeviceContext");
           return type_of(mode) != as_type(default_device);
         });
}

bool replaces_method(PyTypeObject* type, const char* name) {
  return !lookup(type, name).is(lookup(as_type(THPVariableClass), name));
}

bool is_watched(handle value) {
  static const handle usual = lookup(as_type(THPVariableClass), "__torch_function__");
  const handle handler = handler_of(value);
  return has_watching_mode() || (handler && !handler.is(usual));
}

}  // namespace pliant::python
