// Gives the device each ATen kernel that the CPU has, with CUDA's rules for operands and its waits.
// There is no catch-all: an op of another namespace runs only if it has a kernel for the device.
#include <algorithm>
#include <span>

#include "support/simulator/device/aliases.h"
#include "support/simulator/machine.h"

namespace pliant::simulator {
namespace {

using Names = std::initializer_list<std::string_view>;
using Arguments = std::span<c10::IValue>;

/// The CPU has no kernel of its own for these, but their composites would not serve this device.
constexpr Names kComposites = {"aten::copy_",        "aten::convolution",
                               "aten::_convolution", "aten::convolution_backward",
                               "aten::mode.values",  "aten::conj_physical_"};

// From here on, ops go by their names with no namespace, overload or final underscore.

/// These have kernels below or in fused.cpp.
constexpr Names kWrittenByHand = {"empty",
                                  "empty_strided",
                                  "_efficientzerotensor",
                                  "native_dropout",
                                  "native_layer_norm",
                                  "native_layer_norm_backward",
                                  "_fused_sdp_choice"};
/// The CPU's kernels of these never look at the data.
constexpr Names kViews = {"as_strided",
                          "view",
                          "_reshape_alias",
                          "unfold",
                          "view_as_real",
                          "view_as_complex",
                          "_nested_view_from_buffer",
                          "is_set_to"};
/// CUDA lacks the ops that have one of these in their names.
constexpr Names kOnlyOnCpu = {"_for_cpu", "mkldnn", "histogram", "_add_relu", "from_file"};
/// These take a CPU tensor with no dimensions, as pointwise ops other than clamp do.
constexpr Names kTakeCpuScalars = {
    "fill",         "masked_fill", "index_fill",    "_index_put_impl", "where",
    "floor_divide", "rsub",        "__ilshift__",   "__irshift__",     "_fused_adam",
    "_fused_adamw", "_fused_sgd",  "_fused_adagrad"};
/// These wait, as do those whose tags say that a size or a number depends on data.
constexpr Names kWait = {"_linalg_svd", "_linalg_eigh", "linalg_eig"};

bool is_among(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

std::string base_name(const c10::OperatorHandle& op) {
  std::string name = op.operator_name().name.substr(std::strlen("aten::"));
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  return name;
}

void for_each_tensor(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) value = change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  c10::impl::GenericList list(value.toList().elementType());
  for (c10::IValue item : value.toListRef()) {
    replace_tensors(item, change);
    list.push_back(std::move(item));
  }
  value = list;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

bool copy_waits(const at::Tensor& to, const at::Tensor& from, bool is_non_blocking) {
  if (to.is_cpu() == from.is_cpu() || to.numel() == 0) return false;
  return !is_non_blocking || (to.is_cpu() && !to.is_pinned());
}

/// Indices on the host are copied, and a mask goes through `nonzero`.
bool indexing_waits(const c10::IValue& indices) {
  bool waits = false;
  for_each_tensor(indices, [&](const at::Tensor& index) {
    waits |= index.is_cpu() || index.dtype() == at::kBool || index.dtype() == at::kByte;
  });
  return waits;
}

/// `x[mask] = number`, which CUDA does with `masked_fill_`.
bool is_masked_fill(Arguments put) {
  const at::Tensor& value = put[2].toTensor();
  int indices = 0, masks = 0;
  for_each_tensor(put[1], [&](const at::Tensor& index) {
    ++indices;
    masks += index.dtype() == at::kBool && !index.is_cpu();
  });
  return indices == 1 && masks == 1 && value.is_cpu() && value.numel() == 1 && !put[3].toBool();
}

class OnHost final : public c10::OperatorKernel {
 public:
  OnHost(const c10::OperatorHandle& op, bool is_pointwise)
      : name_(base_name(op)),
        is_indexing_(name_ == "index" || name_ == "_index_put_impl"),
        takes_cpu_scalars_((is_pointwise && name_ != "clamp") || is_among(name_, kTakeCpuScalars)),
        waits_(op.hasTag(at::Tag::dynamic_output_shape) ||
               op.hasTag(at::Tag::data_dependent_output) || is_among(name_, kWait)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) const {
    const InKernel in_kernel;
    const c10::FunctionSchema& schema = op.schema();
    const size_t first = stack->size() - schema.arguments().size();
    const Arguments arguments = std::span(*stack).subspan(first);
    const c10::Device device = device_of(arguments);
    if (name_ != "copy") check_devices(schema, arguments, device);
    if (waits(schema, arguments)) ++counters().waits;

    Tensors written;
    for (size_t i = 0; i < arguments.size(); ++i)
      if (is_written(schema.arguments()[i]))
        for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { written.push_back(tensor); });
    for (const at::Tensor& tensor : written) tensor.storage().mutable_data();  // copy on write

    Aliases aliases(device);
    for (size_t i = 0; i < arguments.size(); ++i) {
      c10::IValue& value = arguments[i];
      replace_tensors(value, [&](const at::Tensor& tensor) { return aliases.on_host(tensor); });
      if (value.isStorage()) value = aliases.on_host(value.toStorage());
      if (value.isDevice()) value = c10::Device(at::kCPU);
      if (schema.arguments()[i].name() == "generator")
        value = draw(device, 4, value.toOptional<at::Generator>()).on_host();
    }
    call_cpu_kernel(op, stack);
    for (const at::Tensor& tensor : written) aliases.update(tensor);
    for (c10::IValue& result : std::span(*stack).subspan(first))
      replace_tensors(result, [&](const at::Tensor& tensor) { return aliases.on_device(tensor); });
  }

 private:
  static c10::Device device_of(Arguments arguments) {
    std::optional<c10::Device> device;
    for (const c10::IValue& value : arguments) {
      if (value.isDevice()) return value.toDevice();
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (!device && tensor.is_privateuseone()) device = tensor.device();
      });
    }
    return device.value_or(kSim);  // only a generator brought the call here
  }

  void check_devices(const c10::FunctionSchema& schema, Arguments arguments,
                     c10::Device device) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      const auto check = [&](c10::Device other) {
        TORCH_CHECK(
            other == device,
            "Expected all tensors to be on the same device, but found at least two devices, ",
            device, " and ", other, "! (when checking argument ", argument.name(), " of ",
            schema.name(), ")");
      };
      if (arguments[i].isStorage()) check(arguments[i].toStorage().device());
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        const bool is_scalar = takes_cpu_scalars_ && tensor.dim() == 0 && !is_written(argument);
        if (!tensor.is_cpu() || !(is_scalar || (is_indexing_ && i == 1))) check(tensor.device());
      });
    }
  }

  bool waits(const c10::FunctionSchema& schema, Arguments arguments) const {
    const auto named = [&](std::string_view name) {
      return arguments[schema.argumentIndexWithName(name).value()];
    };
    if (name_ == "copy")
      return copy_waits(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
    if (is_indexing_)
      return indexing_waits(arguments[1]) && (name_ == "index" || !is_masked_fill(arguments));
    if (name_ == "masked_fill" || name_ == "index_fill")
      return named("value").isTensor() && !named("value").toTensor().is_cpu();
    if (name_ == "repeat_interleave") return named("output_size").isNone();
    if (name_ == "segment_reduce") return !named("lengths").isNone() && !named("unsafe").toBool();
    return waits_;
  }

  std::string name_;
  bool is_indexing_, takes_cpu_scalars_, waits_;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a set of bits
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<c10::Device> device,
                 std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kSim));
  return at::detail::empty_generic(sizes, c10::GetAllocator(kSim), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<c10::Device> device, std::optional<bool> is_pinned) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kSim));
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kSim), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor zeros(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> is_pinned) {
  const InKernel in_kernel;
  return at::zeros(sizes, dtype, layout, device, is_pinned);
}

/// Without this, `module.to` would make new parameters, and untie those that were tied.
bool can_swap_data(const at::Tensor& a, const at::Tensor& b) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_meta();
  };
  return a.key_set() == b.key_set() || (is_dense(a) && is_dense(b));
}

void record_stream(at::Tensor&, c10::Stream) {}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_efficientzerotensor", zeros);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("record_stream", record_stream);

  std::vector<c10::OperatorHandle> ops;
  std::unordered_set<std::string> pointwise;  // not every overload has the tag
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    ops.push_back(*op);
    if (op->hasTag(at::Tag::pointwise)) pointwise.insert(base_name(*op));
  }
  for (const c10::OperatorHandle& op : ops) {
    const std::string name = base_name(op), full_name = c10::toString(op.operator_name());
    const auto is_in_name = [&](std::string_view part) { return name.find(part) != name.npos; };
    if (is_among(name, kWrittenByHand) || std::ranges::any_of(kOnlyOnCpu, is_in_name)) continue;
    if (!op.hasKernelForDispatchKey(c10::DispatchKey::CPU) && !is_among(full_name, kComposites))
      continue;
    library.impl(full_name.c_str(),
                 is_among(name, kViews)
                     ? torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel>()
                     : torch::CppFunction::makeFromBoxedFunctor(
                           std::make_unique<OnHost>(op, pointwise.contains(name))));
  }
}

}  // namespace pliant::simulator
