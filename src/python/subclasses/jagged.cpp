#include "python/subclasses/jagged.h"

#include "python/state/adopt.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/subclasses/gathered_views.h"
#include "python/subclasses/nested.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

/// While it lives, the layer handles the ops that this thread calls on real nested tensors.
class LayerInFallback final : public TensorKind::Scope {
 public:
  /// The names are those of the positional arguments, for the layer's messages.
  LayerInFallback(const Invocation& call, const std::vector<std::string>& names);
  LayerInFallback(const LayerInFallback&) = delete;
  LayerInFallback& operator=(const LayerInFallback&) = delete;
  ~LayerInFallback() override;

  /// The innermost fallback's arguments by name, or None outside any.
  static object arguments();
  /// A dict that lasts as long as the outermost fallback, or None outside any.
  static object state();

 private:
  const Invocation& call_;
  const std::vector<std::string>& names_;
  LayerInFallback* outer_;
  object state_;
  std::optional<GatheredViews> views_;  // the outermost has them
};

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

object call_in_layer(handle function, const py::args& arguments, const py::kwargs& keywords) {
  const Invocation call{function.ptr(), nullptr, 0, nullptr};
  const std::vector<std::string> no_names;
  const LayerInFallback layer(call, no_names);
  return function(*arguments, **keywords);
}

/// A number that changes whenever the capture records a write to the tensor's memory. It is 0 in a
/// fallback.
int revision(const at::Tensor& tensor) {
  const capture::Traced* traced = capture::Traced::of(tensor);
  return traced != nullptr ? traced->window().memory->contents.id : 0;
}

/// The values of a nested tensor, as a view of it.
object values_with_history(handle nested) {
  GatheredViews::synchronize();
  return steal(THPVariable_Wrap(values_of(THPVariable_Unpack(nested.ptr()))));
}

int adopt_jagged(PythonState& state, Source source, handle value, const std::string& name) {
  static const handle stand_in_for = import_name("pliant._jagged.tensor", "stand_in_for_input");
  for (const InputSources::Tensor& input : state.inputs.sources().tensors) {
    if (input.kind == &jagged_kind() && state.sources[input.wrapper].value.is(value))
      return state.sources.add_repeat(std::move(source), input.wrapper, value, name, "tensor");
  }
  const int index =
      state.sources.add(std::move(source), {Kind::Exactly, 0, borrow(nested_tensor_class())}, value,
                        name, "a jagged tensor");
  const WithoutOverrides plainly;
  const object dict = steal(PyObject_GenericGetDict(value.ptr(), nullptr));
  const int attributes = add_source(state, {Route::Attributes, index}, dict, name + ".__dict__");
  const object programs_dict = state.sources[attributes].stand_in;
  const auto part = [&](const char* key) {
    return Source{Route::Item, attributes, 0, py::str(key)};
  };
  const auto read = [&](const char* key, const char* shown) {
    return adopt(state, part(key), dict[key], name + shown);
  };

  static const handle own_names = import_name("pliant._jagged.tensor", "OWN_NAMES");
  for (const handle key : own_names) {
    if (read_item(state, programs_dict, key))
      throw Refusal(name + " has an attribute `" + key.cast<std::string>() + "`, a reserved name");
  }

  const Untraced untraced;
  const object values = for_real([&] { return values_with_history(value); });
  const int of_values = add_source(state, part("_values"), values, name + ".values()");
  state.inputs.set_wrapper({of_values, &jagged_kind(), index, true});
  const object dense = state.sources[of_values].stand_in;
  const object stand_in =
      stand_in_for(programs_dict, dense, read("_offsets", ".offsets()"),
                   read("_lengths", ".lengths()"), read("_ragged_idx", "._ragged_idx"),
                   read("_metadata_cache", "._metadata_cache"), "`" + name + "`");
  state.sources[index].stand_in = stand_in;
  state.sources.index_stand_in(index);
  return index;
}

struct LayerInCapture final : TensorKind::Scope {
  GatheredViews views;
};

struct JaggedKind final : TensorKind {
  [[nodiscard]] bool matches(PyTypeObject* type) const override {
    return type == as_type(nested_tensor_class());
  }
  int adopt(PythonState& state, Source source, handle value,
            const std::string& name) const override {
    return adopt_jagged(state, std::move(source), value, name);
  }
  [[nodiscard]] Unwrapped unwrap(handle wrapper, handle /*inner*/) const override {
    return {.remade = values_with_history(wrapper)};
  }
  [[nodiscard]] bool is_proxy(handle value) const override {
    static const handle base = import_name("pliant._jagged.dispatch", "StandIn");
    return is_a(value, as_type(base));
  }
  [[nodiscard]] std::unique_ptr<Scope> enter_capture(History& /*history*/) const override {
    return std::make_unique<LayerInCapture>();
  }
  [[nodiscard]] std::unique_ptr<Scope> enter_fallback(
      const Invocation& call, const std::vector<std::string>& names) const override {
    return std::make_unique<LayerInFallback>(call, names);
  }
};

}  // namespace

const TensorKind& jagged_kind() {
  static constexpr JaggedKind kKind;
  return kKind;
}

void define_jagged(py::module_& module) {
  module.def("call_in_layer", call_in_layer);
  module.def("fallback_arguments", LayerInFallback::arguments);
  module.def("fallback_state", LayerInFallback::state);
  module.def("gathered_view", torch::wrap_pybind_function(GatheredViews::make));
  module.def("revision", revision);
  module.def("take_history", torch::wrap_pybind_function(take_history));
  module.def("values_of", values_with_history);
}

void add_jagged_models(Models& models) {
  models["pliant._C.revision"] = [](NativeCall& call) -> object {
    if (capture::Traced::of(THPVariable_Unpack(call[0].ptr())) == nullptr) refuse(call);
    return call.run();
  };
  models["pliant._C.gathered_view"] = [](NativeCall& call) {
    return steal(THPVariable_Wrap(GatheredViews::make(THPVariable_Unpack(call[0].ptr()),
                                                      call[1].cast<int64_t>(),
                                                      THPVariable_Unpack(call[2].ptr()))));
  };
}

// Here, since the C++ interface has no jagged layer and puts the key to another use.
// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&GatheredViews::watch>());
}
// NOLINTEND

}  // namespace pliant::python
