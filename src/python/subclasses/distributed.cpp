#include "python/subclasses/distributed.h"

#include "capture/capture.h"
#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/subclasses/dtensor.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

Py_ssize_t slot_offset(handle owner, const char* name) {
  return reinterpret_cast<PyMemberDescrObject*>(lookup(type_of(owner), name).ptr())
      ->d_member->offset;
}

void guard_dtensor_settings(PythonState& state) {
  static const handle replicates =
      import_name("torch._C", "_get_dtensor_allow_implicit_replication");
  static const handle handlers = import_name("pliant._distributed.internals", "HANDLERS");
  if (state.objects.knows(handlers)) return;
  read_query(state, replicates, py::tuple());
  pin(state, handlers);
  guard_length(state, handlers, false);
}

int adopt_dtensor(PythonState& state, Source source, handle value, const std::string& name) {
  const at::Tensor& real = THPVariable_Unpack(value.ptr());
  if (capture::Traced::of(real) != nullptr)
    throw Refusal(name + " is a DTensor that is left over from another capture", true);
  if (const std::optional<int> index = adopt_again(state, source, value, name)) return *index;
  guard_dtensor_settings(state);

  const object type = borrow(as_object(distributed_classes.dtensor));
  const int index =
      state.sources.add(std::move(source), {Kind::Exactly, 0, type}, value, name, "a DTensor");
  const object spec = value.attr("_spec");
  const object dict = steal(PyObject_GenericGetDict(spec.ptr(), nullptr));
  const int of_spec = state.sources.add({Route::Field, index, slot_offset(value, "_spec")},
                                        instance_of(spec), spec, name + "._spec", describe(spec));
  const int attributes = state.sources.add({Route::Attributes, of_spec}, instance_of(dict), dict,
                                           name + "._spec.__dict__", "a dict");
  for (const char* key : {"mesh", "placements", "shard_order"}) {
    const object field = dict[key];
    state.sources.add({Route::Item, attributes, 0, py::str(key)}, {Kind::Constant, 0, field}, field,
                      name + "._spec." + key, describe(field));
  }
  if (!is_constant(dict["placements"]) || !is_constant(dict["mesh"]))
    throw Refusal(name + " has a placement with state of its own", true);

  const object part = value.attr("_local_tensor");
  const std::string local_name = name + ".to_local()";
  if (!passes_for_tensor(part.ptr()) ||
      capture::Traced::of(THPVariable_Unpack(part.ptr())) != nullptr)
    throw Refusal(local_name + " is " + describe(part), true);
  const int of_local = state.sources.add({Route::Field, index, slot_offset(value, "_local_tensor")},
                                         {Kind::Tensor}, part, local_name, "a tensor");
  const at::Tensor real_local = for_real([&] { return local_input(real, part); });
  require_compilable(real_local, name);

  const at::Tensor global = capture::add_sharded_input(state.recorder, real, real_local, name,
                                                       dimensions_of(state, index));
  const at::Tensor local =
      capture::add_input(state.recorder, real_local, local_name,
                         std::vector<capture::DimensionSpec>(real_local.dim()));
  const auto sharding = sharding_of(value);
  const capture::Sizes expected = sharding->local_sizes(state.recorder.sizes_of(global));
  const capture::Sizes found = state.recorder.sizes_of(local);
  if (!std::ranges::equal(expected, found, {}, &capture::Expr::hint, &capture::Expr::hint))
    throw Refusal(local_name + " has other sizes than its placements give this rank", true);
  for (size_t d = 0; d < found.size(); ++d)
    state.recorder.facts().require(eq(found[d], expected[d]), ir::Check::Kind::Branch);

  capture::Traced::make_sharded(global, {local, sharding});
  state.inputs.add_tensor(index, global);
  state.inputs.add_tensor(of_local, local);
  state.inputs.set_wrapper({of_local, &dtensor_kind(), index});
  return index;
}

struct DTensorKind final : TensorKind {
  void load() const override {
    static const handle load_layer = import_name("pliant._distributed", "load");
    load_layer();
  }
  [[nodiscard]] bool matches(PyTypeObject* type) const override {
    return type == distributed_classes.dtensor;
  }
  int adopt(PythonState& state, Source source, handle value,
            const std::string& name) const override {
    return adopt_dtensor(state, std::move(source), value, name);
  }
  [[nodiscard]] Unwrapped unwrap(handle wrapper, handle inner) const override {
    return {.tensor = local_input(THPVariable_Unpack(wrapper.ptr()), inner)};
  }
  [[nodiscard]] object redirect_item(handle owner) const override {
    if (type_of(owner) != distributed_classes.mesh) return {};
    static const handle sliced = import_name("pliant._distributed.groups", "SlicedMesh");
    return sliced(owner);
  }
  [[nodiscard]] std::unique_ptr<Scope> enter_capture(History& history) const override {
    std::shared_ptr<void>& learnt = history.learnt[this];
    if (!learnt) learnt = std::make_shared<LearntShardings>();
    return std::make_unique<GradientGuesses>(std::static_pointer_cast<LearntShardings>(learnt));
  }
};

struct AwaitedKind final : TensorKind {
  [[nodiscard]] bool matches(PyTypeObject* type) const override {
    return type == distributed_classes.awaited;
  }
  int adopt(PythonState& state, Source source, handle value,
            const std::string& name) const override {
    return adopt_tensor(state, std::move(source), value, name,
                        for_real([&] { return arrived(value); }));
  }
  [[nodiscard]] Unwrapped unwrap(handle wrapper, handle /*inner*/) const override {
    return {.tensor = arrived(wrapper)};
  }

  /// The program may call `wait` on what in eager would be of this kind, and is a traced tensor.
  [[nodiscard]] object redirect_attribute(PythonState& state, handle owner,
                                          handle name) const override {
    const auto is = [&](const char* text) {
      return PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0;
    };
    if (!is_tensor(owner) || (!is("wait") && !is("trigger_wait"))) return {};
    guard_class(state, owner);
    const handle real = state.inputs.real_tensor(owner);
    if (real ? !matches(type_of(real)) : !state.recorder.facts().is_distributed) return {};
    static const handle has_arrived = import_name("pliant._distributed", "Arrived");
    return has_arrived(owner);
  }
};

/// `a == b` for meshes, without running Python.
bool same_mesh(handle a, handle b) {
  static const std::array names = {
      py::str("_dim_group_names").release(), py::str("_flatten_rank_map").release(),
      py::str("_coordinate_on_dim").release(), py::str("_mesh_dim_names").release(),
      py::str("_device_type").release()};
  return std::ranges::all_of(names, [&](handle name) {
    const handle x = get_item(existing_dict(a.ptr()), name);
    const handle y = get_item(existing_dict(b.ptr()), name);
    return x && y && x.equal(y);
  });
}

/// Its ops are not recorded, and yet its sizes stay symbolic.
object run_unrecorded(handle function) {
  const c10::impl::ExcludeDispatchKeyGuard guard(
      c10::DispatchKeySet({aten::kAboveAutograd, aten::kBelowAutograd}));
  return function();
}

object fixed(NativeCall& call, handle value) {
  object plain = specialize(value);
  if (!is_constant(plain)) refuse(call);
  return plain;
}

/// `ask(function, arguments, keywords)`, for a function whose answer depends on nothing else.
object ask(NativeCall& call) {
  py::list arguments;
  py::dict keywords;
  for (const handle argument : call[1]) arguments.append(fixed(call, argument));
  for (const auto& [name, argument] : py::dict(borrow(call[2])))
    keywords[name] = fixed(call, argument);
  const Untraced untraced;
  const capture::Recorder::Pause pause;
  const object answer = call[0](*arguments, **keywords);
  return PyList_CheckExact(answer.ptr()) ? steal(PySequence_List(answer.ptr()))
                                         : fixed(call, answer);
}

object convert(NativeCall& call) {
  guard_dtensor_settings(call.state);
  return convert_tensor(call.operands);
}

}  // namespace

const TensorKind& dtensor_kind() {
  static constexpr DTensorKind kKind;
  return kKind;
}

const TensorKind& awaited_kind() {
  static constexpr AwaitedKind kKind;
  return kKind;
}

void define_distributed(py::module_& module) {
  module.def("make_dtensor", make_dtensor);
  module.def("run_unrecorded", run_unrecorded);
  module.def("is_symbolic", is_symbolic);
  module.def("add_distributed_class", [](std::string_view role, handle type) {
    PyTypeObject* const kept = as_type(type.inc_ref());
    if (role == "dtensor") distributed_classes.dtensor = kept;
    if (role == "awaited") distributed_classes.awaited = kept;
    if (role == "mesh") distributed_classes.mesh = kept;
    if (role == "awaited") transparent_wrappers.push_back(kept);
    if (role == "mesh") value_classes.push_back({kept, same_mesh, true});
  });
}

void add_distributed_models(Models& models) {
  models["pliant._C.ask"] = ask;
  models["pliant._C.convert"] = convert;
  models["torch._C._distributed.*"] = exposing(Depth::Data);  // placements
  for (const char* name : {"size", "rank", "name"})
    models[std::string("torch._C._distributed_c10d.") + name] = exposing(Depth::Data);
}

}  // namespace pliant::python
