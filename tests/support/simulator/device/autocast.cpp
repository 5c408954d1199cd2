// CUDA's autocast, from torch's own lists of ops. The kernels are boxed, as those compile quickly.
#include <span>

#include "support/simulator/device/device.h"

namespace pliant::simulator {
namespace {

using at::autocast::CastPolicy;

template <CastPolicy kPolicy>
at::ScalarType type_for(std::span<c10::IValue> arguments) {
  if (kPolicy == CastPolicy::fp32) return at::kFloat;
  at::ScalarType type = at::autocast::get_autocast_dtype(kSim);
  if (kPolicy == CastPolicy::promote)
    for (const c10::IValue& value : arguments)
      if (value.isTensor()) type = at::autocast::prioritize(type, value.toTensor(), kSim);
  return type;
}

template <CastPolicy kPolicy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  if (kPolicy == CastPolicy::fp32_set_opt_dtype) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kSim))
      dtype = at::kFloat;
  } else {
    const at::ScalarType type = type_for<kPolicy>(arguments);
    for (c10::IValue& value : arguments) {
      if (value.isTensor()) value = at::autocast::cached_cast(type, value.toTensor(), kSim);
      if (value.isTensorList())
        value = at::autocast::cached_cast(type, at::TensorList(value.toTensorVector()), kSim);
    }
  }
  op.callBoxed(stack);
}

template <CastPolicy kPolicy>
void add(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<autocast<kPolicy>>());
}

void refuse(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK(false, op.operator_name(), " is unsafe to autocast");
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
#define NAME(op, ...) (#op __VA_OPT__("." #__VA_ARGS__)),
  add<CastPolicy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  add<CastPolicy::fp32>(library, {AT_FORALL_FP32(NAME)});
  add<CastPolicy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  add<CastPolicy::promote>(library, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
  library.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<refuse>());
}

}  // namespace pliant::simulator
