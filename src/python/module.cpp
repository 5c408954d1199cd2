#include "python/compiled.h"
#include "python/function.h"
#include "python/hooks.h"
#include "python/models/models.h"
#include "python/native_run.h"
#include "python/saving/loaded.h"
#include "python/state/tensor_kind.h"
#include "python/subclasses/arrays.h"
#include "python/subclasses/distributed.h"
#include "python/subclasses/general.h"
#include "python/subclasses/jagged.h"
#include "python/values/numbers.h"
#include "python/values/overrides.h"
#include "shape/rules.h"

namespace pliant::python {
namespace {

using backend::Backend;

const Models& all_models() {
  static const Models models = [] {
    Models all;
    for (const auto add :
         {add_builtin_models, add_output_models, add_torch_models, add_tensor_data_models,
          add_parameter_models, add_warning_models, add_autograd_models, add_random_models,
          add_transform_models, add_distributed_models, add_jagged_models, add_subclass_models,
          add_array_models, add_override_models})
      add(all);
    return all;
  }();
  return models;
}

bool compiles_for(c10::Device device) {
  if (device.is_cpu()) return true;
  try {
    if (Backend::find(device) == nullptr) return false;
    Backend::of(device).require_usable();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

py::list size_rules() {
  py::list list;
  for (const shape::Rule& rule : shape::rules()) {
    list.append(py::make_tuple(rule.name, to_string(rule.from), to_string(rule.to),
                               rule.when ? to_string(*rule.when) : "True"));
  }
  return list;
}

}  // namespace

PYBIND11_MODULE(_C, module) {  // NOLINT: pybind11's macro
  static const std::array kinds = {&jagged_kind(), &dtensor_kind(), &awaited_kind(),
                                   &general_kind(), &array_kind()};
  TensorKind::all = kinds;
  substitutes = {all_models, defer_warning_of_op, unwrap_compiled};
  define_numbers(module);
  define_distributed(module);
  define_loading(module, Function::pass_options);  // first, since its overloads are the narrower
  define_compiled_function(module);
  module.attr("version") = PLIANT_VERSION;
  module.def("describe_cpu", [] {
    Backend::of(c10::kCPU).require_usable();
    return Backend::of(c10::kCPU).describe();
  });
  module.def("reset", Function::reset_all);
  module.def("allow_compiling", [](bool allowed) { Function::compiling_is_allowed = allowed; });
  module.def("set_hooks", [](handle from) {
    const auto get = [&](const char* name) { return object(from.attr(name)).release(); };
    hooks = {get("CaptureError"), get("MarkError"), get("read_marks"), get("warn_of_fallback"),
             get("logger"),       get("identify"),  get("split"),      get("as_if_whole")};
  });
  module.def("set_shims", [](py::dict shims, py::dict wrapper_shims) {
    substitutes.shims = shims.release();
    substitutes.wrapper_shims = wrapper_shims.release();
  });
  define_jagged(module);
  module.def("compiles_for", compiles_for);
  module.def("add_value_class",
             [](handle type) { value_classes.push_back({as_type(type.inc_ref())}); });
  module.def("has_watching_mode", has_watching_mode);
  define_pieces(module);
  // For the shims. The observer answers these calls itself.
  for (const char* name : {"as_numpy_scalar",
                           "ask",
                           "convert",
                           "defer",
                           "defer_if_opaque",
                           "differentiate",
                           "draw_below",
                           "imitate_view",
                           "make_class",
                           "make_wrapper",
                           "needs_grad_mode",
                           "run_engine",
                           "enter_inference_mode",
                           "hooks_on",
                           "leave_inference_mode",
                           "leave_lock",
                           "logging_place",
                           "refuse",
                           "run_checkpoint",
                           "snapshot",
                           "warm_up"}) {
    module.def(name, [name](const py::args&) {
      throw std::logic_error(std::string(name) + " is called outside a capture");
    });
  }
  // For the tests and the benchmarks.
  module.def("size_rules", size_rules);
  module.def("empty_pool", [] {
    for (const Backend* backend : Backend::all()) backend->release_memory();
  });
  module.def("eager_returns", [] { return Function::eager_returns; });
  module.def("kernels_compiled", [] { return Backend::of(c10::kCPU).compiled_count(); });
  module.def(
      "set_debug_options",
      [](bool verify, bool reference) { Function::pass_options = {verify, reference}; },
      py::arg("verify"), py::arg("reference"));
}

}  // namespace pliant::python
