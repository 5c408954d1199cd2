#include "python/jagged.h"

namespace pliant::python {
namespace {

thread_local LayerInFallback* innermost = nullptr;
int fallbacks = 0;  // on all threads; guarded by the GIL

/// Torch's own is back whenever no fallback runs, so that nothing else ever sees ours.
void set_torch_function(bool ours) {
  static const handle original = import_name("pliant._jagged.fallback", "TORCHS_OWN");
  static const handle replacement = import_name("pliant._jagged.fallback", "REPLACEMENT");
  const py::error_scope keep_error;
  nested_tensor_class().attr("__torch_function__") = ours ? replacement : original;
}

}  // namespace

handle nested_tensor_class() {
  static const handle type = import_name("torch.nested._internal.nested_tensor", "NestedTensor");
  return type;
}

bool is_layer_object(handle value) {
  static const handle base = import_name("pliant._jagged.tensor", "StandIn");
  return is_a(value, as_type(base));
}

object values_with_history(handle nested) {
  const at::Tensor& tensor = THPVariable_Unpack(nested.ptr());
  if (tensor.requires_grad()) return steal(THPVariable_Wrap(at::_nested_get_values(tensor)));
  const object values = nested.attr("_values");
  const at::Tensor& dense = THPVariable_Unpack(values.ptr());
  return dense.requires_grad() ? steal(THPVariable_Wrap(dense.detach())) : values;
}

LayerInFallback::LayerInFallback(const Invocation& call, const std::vector<std::string>& names)
    : call_(call), names_(names), outer_(innermost) {
  if (fallbacks == 0) set_torch_function(true);
  ++fallbacks;
  innermost = this;
}

LayerInFallback::~LayerInFallback() {  // NOLINT(bugprone-exception-escape): it set the same before
  innermost = outer_;
  if (--fallbacks == 0) set_torch_function(false);
}

object LayerInFallback::arguments() {
  if (innermost == nullptr) return py::none();
  const Invocation& call = innermost->call_;
  py::dict named;
  for (size_t i = 0; i < call.count(); ++i)
    named[py::str(call.name_of(i, innermost->names_))] = handle(call.arguments[i]);
  return std::move(named);
}

}  // namespace pliant::python
