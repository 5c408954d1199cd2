#include "python/subclasses/jagged.h"

#include "python/observer/model.h"

namespace pliant::python {
namespace {

thread_local LayerInFallback* innermost = nullptr;
int fallbacks = 0;  // on all threads; guarded by the GIL

/// Torch's own are back whenever no fallback runs, so that nothing else ever sees ours.
void replace_methods(bool ours) {
  static const handle table = import_name("pliant._jagged.fallback", "REPLACED");
  const py::error_scope keep_error;
  for (const handle row : table) {
    const auto method = py::reinterpret_borrow<py::tuple>(row);  // class, name, torch's, ours
    py::setattr(method[0], method[1], method[ours ? 3 : 2]);
  }
}

object call_in_layer(handle function, const py::args& arguments, const py::kwargs& keywords) {
  const Invocation call{function.ptr(), nullptr, 0, nullptr};
  const std::vector<std::string> no_names;
  const LayerInFallback layer(call, no_names);
  return function(*arguments, **keywords);
}

/// A number that changes whenever the capture records a write to the tensor's memory.
object revision(NativeCall& call) {
  const capture::Traced* traced = capture::Traced::of(THPVariable_Unpack(call[0].ptr()));
  if (traced == nullptr) refuse(call);
  return py::int_(traced->window().memory->contents.id);
}

}  // namespace

void define_jagged(py::module_& module) {
  module.def("call_in_layer", call_in_layer);
  module.def("fallback_arguments", LayerInFallback::arguments);
  module.def("fallback_state", LayerInFallback::state);
  module.def("gathered_view", torch::wrap_pybind_function(GatheredViews::make));
  module.def("revision", [](handle /*tensor*/) { return 0; });  // a fallback keeps nothing derived
  module.def("take_history", torch::wrap_pybind_function(take_history));
  module.def("values_of", values_with_history);
}

void add_jagged_models(Models& models) {
  models["pliant._C.revision"] = revision;
  models["pliant._C.gathered_view"] = [](NativeCall& call) {
    return steal(THPVariable_Wrap(GatheredViews::make(THPVariable_Unpack(call[0].ptr()),
                                                      call[1].cast<int64_t>(),
                                                      THPVariable_Unpack(call[2].ptr()))));
  };
}

bool is_layer_object(handle value) {
  static const handle base = import_name("pliant._jagged.dispatch", "StandIn");
  return is_a(value, as_type(base));
}

object values_with_history(handle nested) {
  GatheredViews::synchronize();
  return steal(THPVariable_Wrap(values_of(THPVariable_Unpack(nested.ptr()))));
}

LayerInFallback::LayerInFallback(const Invocation& call, const std::vector<std::string>& names)
    : call_(call), names_(names), outer_(innermost) {
  if (fallbacks == 0) replace_methods(true);
  ++fallbacks;
  innermost = this;
  if (outer_ == nullptr) views_.emplace();
}

LayerInFallback::~LayerInFallback() {  // NOLINT(bugprone-exception-escape): it set the same before
  try {
    if (views_) GatheredViews::synchronize();
  } catch (const c10::Error& error) {
    TORCH_WARN("a write to a slice of a jagged tensor failed: ", error.what_without_backtrace());
  }
  innermost = outer_;
  if (--fallbacks == 0) replace_methods(false);
}

object LayerInFallback::state() {
  if (innermost == nullptr) return py::none();
  LayerInFallback* outermost = innermost;
  while (outermost->outer_ != nullptr) outermost = outermost->outer_;
  if (!outermost->state_) outermost->state_ = py::dict();
  return outermost->state_;
}

object LayerInFallback::arguments() {
  if (innermost == nullptr) return py::none();
  const Invocation& call = innermost->call_;
  py::dict named;
  for (size_t i = 0; i < call.count(); ++i)
    named[py::str(call.name_of(i, innermost->names_))] = handle(call.arguments[i]);
  return std::move(named);
}

// Here, since the C++ interface has no jagged layer and puts the key to another use.
// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&GatheredViews::watch>());
}
// NOLINTEND

}  // namespace pliant::python
