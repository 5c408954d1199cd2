#include "python/subclasses/dtensor.h"

#include "capture/calls/op_call.h"
#include "distributed/conversion.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"
#include "python/values/objects.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using capture::Recorder;
using capture::Refusal;
using capture::Sizes;
using capture::Traced;

thread_local GradientGuesses* current = nullptr;

/// A reference that any thread may drop.
using Shared = std::shared_ptr<PyObject>;

Shared share(handle value) {
  return {value.inc_ref().ptr(), [](PyObject* raw) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            Py_DECREF(raw);
          }};
}

/// While it lives, the layer's Python runs unobserved, on symbolic numbers, below autograd.
class InLayer {
  py::gil_scoped_acquire gil_;
  NumbersInTorch numbers_;
  aten::BelowAutograd below_;
  WithoutOverrides plainly_;
};

object wrap(const at::Tensor& tensor) { return steal(THPVariable_Wrap(tensor)); }

at::Tensor unwrap(handle value) {
  if (!value.is_none() && !is_tensor(value)) throw Refusal("a DTensor op gives " + describe(value));
  return value.is_none() ? at::Tensor() : THPVariable_Unpack(value.ptr());
}

py::tuple to_tuple(at::IntArrayRef numbers) { return {py::cast(numbers.vec())}; }

/// An argument as torch would pass it to `__torch_dispatch__`.
object to_object(const capture::OpCall& call, const c10::IValue& value, c10::TypePtr type) {
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return py::none();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (type->kind() == c10::ScalarTypeType::Kind) return py::cast(value.toScalarType());
  if (type->kind() == c10::MemoryFormatType::Kind) return py::cast(value.toMemoryFormat());
  if (type->kind() == c10::LayoutType::Kind && value.toLayout() == at::kStrided)
    return py::module_::import("torch").attr("strided");
  if (value.isDevice()) return py::cast(value.toDevice());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isTensor() && Traced::of(value.toTensor()) != nullptr) return wrap(value.toTensor());
  if (value.isList()) {
    py::list items;
    for (const c10::IValue& item : value.toListRef())
      items.append(to_object(call, item, value.toList().elementType()));
    return std::move(items);
  }
  const bool is_complex =
      value.isComplexDouble() || (value.isTensor() && value.toTensor().is_complex());
  if (is_complex || !(value.isScalar() || value.isTensor()))
    throw Refusal(call.name() + " is given a DTensor, and an argument that cannot be followed");
  return to_python(call.number_of(value));
}

/// Holds a `Layout` of the layer.
class DTensorSharding final : public capture::Sharding {
 public:
  explicit DTensorSharding(handle layout) : layout_(share(layout)) {}

  [[nodiscard]] at::Tensor wrap(const at::Tensor& local, at::IntArrayRef sizes,
                                at::IntArrayRef strides) const override {
    const py::gil_scoped_acquire gil;
    at::Tensor global =
        unwrap(layout().attr("wrap")(python::wrap(local), to_tuple(sizes), to_tuple(strides)));
    if (!global.is_inference() && !local.is_inference())
      global.unsafeGetTensorImpl()->set_version_counter(
          local.unsafeGetTensorImpl()->version_counter());
    return global;
  }

  [[nodiscard]] at::Tensor local_of(const at::Tensor& global) const override {
    const py::gil_scoped_acquire gil;
    const object tensor = python::wrap(global);
    if (type_of(tensor) != distributed_classes.dtensor) return {};
    if (layout().attr("describes")(tensor).cast<bool>())
      return local_input(global, tensor.attr("_local_tensor"));
    // Each guess is corrected once, so gradients that alternate cause no more captures.
    const auto learnt = learnt_.lock();
    if (learnt && !learnt->by_guess.contains(handle(guess_.get()))) {
      learnt->by_guess[handle(guess_.get())] = layout().attr("of")(tensor);
      ++learnt->count;
    }
    return {};
  }

  [[nodiscard]] Stack dispatch(const c10::OperatorHandle& op, Stack arguments) const override {
    const InLayer in_layer;
    static const handle function = import_name("pliant._distributed.dispatch", "dispatch");
    const c10::FunctionSchema& schema = op.schema();
    const capture::OpCall call(*Recorder::current(), op, std::move(arguments));
    py::list given;
    for (size_t i = 0; i < schema.arguments().size(); ++i)
      given.append(to_object(call, call[i], schema.arguments()[i].real_type()));

    const object results = function(schema.name(), schema.overload_name(), given);
    Stack stack;
    for (const handle result : results) {
      if (PyBool_Check(result.ptr())) {
        stack.emplace_back(result.cast<bool>());
      } else if (PyList_Check(result.ptr())) {
        Tensors tensors;
        std::ranges::transform(keys_of(result), std::back_inserter(tensors), unwrap);
        stack.emplace_back(std::move(tensors));
      } else {
        stack.emplace_back(unwrap(result));
      }
    }
    return stack;
  }

  void dress(const at::Tensor& global) const override {
    const py::gil_scoped_acquire gil;
    const Untraced untraced;
    const Traced& traced = *Traced::of(global);
    const object dtensor = steal(THPVariable_Wrap(global, distributed_classes.dtensor));
    dtensor.attr("_local_tensor") = python::wrap(traced.shard().local);
    dtensor.attr("_spec") =
        layout().attr("spec")(to_python(traced.window().sizes),
                              to_python(traced.window().layout.strides), global.scalar_type());
  }

  [[nodiscard]] std::string to_string() const override {
    const py::gil_scoped_acquire gil;
    const Untraced untraced;
    return py::str(layout());
  }

  [[nodiscard]] Sizes local_sizes(const Sizes& sizes) const override {
    const InLayer in_layer;
    return sizes_from(layout().attr("local_shape")(to_python(sizes)));
  }

  [[nodiscard]] std::shared_ptr<const Sharding> expect_gradient(bool is_gradient) const override {
    const InLayer in_layer;
    const object guess = py::make_tuple(current->count++, layout());
    object expected = borrow(get_item(current->learnt->by_guess, guess));
    if (!expected) expected = is_gradient ? borrow(layout()) : layout().attr("of_gradient")();
    auto sharding = std::make_shared<DTensorSharding>(expected);
    sharding->guess_ = share(guess);
    sharding->learnt_ = current->learnt;
    return sharding;
  }

 private:
  [[nodiscard]] handle layout() const { return layout_.get(); }

  Shared layout_;
  Shared guess_;
  std::weak_ptr<LearntShardings> learnt_;
};

distributed::Conversion::Function in_layer(handle function) {
  return [shared = share(function)](const at::Tensor& x) {
    const InLayer in_layer;
    return unwrap(handle(shared.get())(wrap(x)));
  };
}

}  // namespace

at::Tensor arrived(handle awaited) {
  const at::Tensor& wrapper = THPVariable_Unpack(awaited.ptr());
  at::Tensor plain = aten::alias_of(unwrap(awaited.attr("trigger_wait")()));
  if (wrapper.requires_grad())
    torch::autograd::impl::set_gradient_edge(plain, torch::autograd::impl::gradient_edge(wrapper));
  return plain;
}

at::Tensor local_input(const at::Tensor& dtensor, handle local) {
  at::Tensor part = aten::alias_of(type_of(local) == distributed_classes.awaited ? arrived(local)
                                                                                 : unwrap(local));
  if (!part.is_inference() && !dtensor.is_inference())
    part.unsafeGetTensorImpl()->set_version_counter(
        dtensor.unsafeGetTensorImpl()->version_counter());
  return part;
}

GradientGuesses::GradientGuesses(std::shared_ptr<LearntShardings> learnt)
    : learnt(std::move(learnt)), outer_(std::exchange(current, this)) {}

GradientGuesses::~GradientGuesses() { current = outer_; }

TensorKind::Expiry GradientGuesses::expiry() const {
  if (count == 0) return nullptr;
  return [learnt = learnt, then = learnt->count] {
    return learnt->count != then ? "a gradient had other placements than were expected" : nullptr;
  };
}

std::shared_ptr<const capture::Sharding> sharding_of(handle dtensor) {
  static const handle layout = import_name("pliant._distributed.layout", "Layout");
  const Untraced untraced;
  return std::make_shared<DTensorSharding>(layout.attr("of")(dtensor));
}

object make_dtensor(handle local, handle layout, handle shape, handle stride) {
  return wrap(capture::make_sharded(*Recorder::current(),
                                    {unwrap(local), std::make_shared<DTensorSharding>(layout)},
                                    sizes_from(shape), sizes_from(stride)));
}

object convert_tensor(const py::tuple& arguments) {
  const auto replay = [function = share(arguments[3])](const at::Tensor& x,
                                                       at::IntArrayRef numbers) {
    const py::gil_scoped_acquire gil;
    return unwrap(handle(function.get())(wrap(x), *to_tuple(numbers)));
  };
  return wrap(distributed::convert(*Recorder::current(), unwrap(arguments[0]),
                                   {in_layer(arguments[1]),
                                    in_layer(arguments[2]),
                                    {.function = replay, .numbers = sizes_from(arguments[4])}}));
}

}  // namespace pliant::python
