#include "python/subclasses/general.h"

#include "aten/keys.h"
#include "aten/operators.h"
#include "capture/capture.h"
#include "capture/record/sharded.h"
#include "python/observer/calls.h"
#include "python/state/adopt.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using capture::Traced;

constexpr const char* kShims = "pliant._shims.subclasses";

/// Calls `__torch_dispatch__`, as the dispatcher's Python key would.
struct PythonDispatch final : capture::Wrapping {
  [[nodiscard]] Stack dispatch(const c10::OperatorHandle& op, Stack arguments) const override {
    if (aten::decomposes(op)) {
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, arguments);
      return arguments;
    }
    const py::gil_scoped_acquire gil;
    {  // Torch looks there for a rule of the class, and makes an entry the first time.
      static const handle registry = import_name("torch._library.simple_registry", "singleton");
      const Untraced untraced;
      registry.attr("find")(c10::toString(op.operator_name()));
    }
    const Retraced retraced;
    const aten::BelowAutograd below;
    (*getPyInterpreter())->dispatch(op, &arguments);
    return arguments;
  }
};

bool has_dispatch(PyTypeObject* type) { return replaces_method(type, "__torch_dispatch__"); }

/// A stand-in has only the attributes in its `__dict__`, and ends with the capture.
void require_simple(PyTypeObject* type) {
  if (declares_slots(type) || lookup(type, "__del__"))
    throw Refusal(c10::str(type->tp_name, " is a tensor subclass with __slots__ or a __del__"));
}

struct GeneralKind final : TensorKind {
  [[nodiscard]] bool matches(PyTypeObject* type) const override {
    return PyType_IsSubtype(type, as_type(THPVariableClass)) != 0 &&
           !THPVariable_CheckTypeExact(type);
  }

  int adopt(PythonState& state, Source source, handle value,
            const std::string& name) const override {
    if (const std::optional<int> index = adopt_again(state, source, value, name)) return *index;
    const int index =
        state.sources.add(std::move(source), instance_of(value), value, name, describe(value));
    require_simple(type_of(value));
    const at::Tensor& real = THPVariable_Unpack(value.ptr());
    require_real(real, name);
    const bool wraps = has_dispatch(type_of(value));
    if (wraps && (real.requires_grad() || real.layout() != at::kStrided || real.is_nested()))
      throw Refusal(name + " has a __torch_dispatch__, and a gradient or a layout of its own",
                    true);
    if (!wraps) require_compilable(real, name);

    const std::vector<capture::DimensionSpec> dims = dimensions_of(state, index);
    const at::Tensor traced = wraps ? capture::add_wrapper_input(state.recorder, real, name, dims,
                                                                 std::make_shared<PythonDispatch>())
                                    : capture::add_input(state.recorder, real, name, dims);
    const object stand_in = steal(THPVariable_Wrap(traced, type_of(value)));
    state.inputs.add_tensor(index, traced);
    return index;
  }
};

PyTypeObject* subclass_in(NativeCall& call, handle type) {
  if (!PyType_Check(type.ptr()) || PyType_IsSubtype(as_type(type), as_type(THPVariableClass)) == 0)
    refuse(call);
  pin(call.state, type);
  require_simple(as_type(type));
  return as_type(type);
}

/// For a function that gives a tensor's memory another class, which is this operand.
Model changing_class(size_t position) {
  return [position](NativeCall& call) {
    // Such a class would ask for its own kernels to be run on it, out of the recorder's sight.
    if (has_dispatch(subclass_in(call, call[position])) ||
        call.keywords.size() > (call.keywords.contains("require_grad") ? 1 : 0))
      refuse(call);
    return call.run();
  };
}

/// `make_wrapper(class, sizes, strides, offset, like)`
object make_wrapper(NativeCall& call) {
  PyTypeObject* type = subclass_in(call, call[0]);
  if (!has_dispatch(type) || TensorKind::of(type) != &general_kind()) refuse(call);
  const at::Tensor wrapper = capture::make_wrapper(
      call.observer.recorder(), Traced::of(THPVariable_Unpack(call[4].ptr()))->example(),
      sizes_from(call[1]), {sizes_from(py::make_tuple(call[3]))[0], sizes_from(call[2])});
  Traced::of(wrapper)->set_wrapping(std::make_shared<PythonDispatch>());
  return steal(THPVariable_Wrap(wrapper, type));
}

/// For a class that is called. Its shim gets the class first.
Model constructor(const char* shim) {
  return [model = by_shim(kShims, shim)](NativeCall& call) {
    call.operands = py::make_tuple(call.callee) + call.operands;
    return model(call);
  };
}

}  // namespace

const TensorKind& general_kind() {
  static constexpr GeneralKind kKind;
  return kKind;
}

void add_subclass_models(Models& models) {
  const std::string base = "torch._C.TensorBase";
  models[base + ".as_subclass"] = changing_class(1);
  models[base + "._make_subclass"] = models["._make_subclass"] = changing_class(0);
  models[base + "._make_wrapper_subclass"] = models["._make_wrapper_subclass"] =
      by_shim(kShims, "make_wrapper");
  models["pliant._C.make_wrapper"] = make_wrapper;
  models["class." + base] = constructor("construct");
  models[base + ".__new__"] = by_shim(kShims, "new_of_class");
  models[base + ".new"] = by_shim(kShims, "new_like");
  for (const char* type :
       {"Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"})
    models[c10::str("class.torch.", type, "Tensor")] = constructor("new_of_type");
}

}  // namespace pliant::python
