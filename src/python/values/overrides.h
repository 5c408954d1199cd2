// Who sees a call of one of torch's functions before torch does: a mode, or an operand's class.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// Whether a mode or this value's `__torch_function__` would be called. A proxy's does not count.
bool is_overridden(handle value);
/// Likewise for any of these values, or of the items of those that are lists or tuples.
bool is_any_overridden(const py::tuple& arguments, const py::dict& keywords);

/// Whether a mode is active that could tell one way of computing a result from another. A default
/// device cannot.
bool has_watching_mode();
/// The same, or whether this value's class could. Torch's default handler cannot.
bool is_watched(handle value);

/// Whether a subclass of Tensor has a method of its own by this name.
bool replaces_method(PyTypeObject* type, const char* name);

/// While it lives, torch's functions call no `__torch_function__`.
class WithoutOverrides {
 public:
  WithoutOverrides() { Functions::set_disabled_state(at::impl::ALL_DISABLED); }
  WithoutOverrides(const WithoutOverrides&) = delete;
  WithoutOverrides& operator=(const WithoutOverrides&) = delete;
  ~WithoutOverrides() { Functions::set_disabled_state(before_); }

 private:
  using Functions = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState before_ = Functions::get_disabled_state();
};

/// The active modes, the outermost first.
std::vector<object> function_modes();

}  // namespace pliant::python
