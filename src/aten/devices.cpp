#include "aten/devices.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "aten/tensors.h"

namespace pliant::aten {

const char* test_driver() {
  static const char* const path =
      std::getenv("_PLIANT_TEST_DRIVER");  // NOLINT(concurrency-mt-unsafe)
  return path;
}

c10::DeviceType gpu_type() { return test_driver() != nullptr ? c10::kPrivateUse1 : c10::kCUDA; }

c10::Device current_gpu() { return c10::impl::VirtualGuardImpl(gpu_type()).getDevice(); }

ir::Autocast autocast_of(ir::Device device) {
  const c10::DeviceType type = type_of(device);
  return {at::autocast::is_autocast_enabled(type),
          from_torch(at::autocast::get_autocast_dtype(type)).value()};
}

ir::ByDevice<ir::Autocast> current_autocast() {
  return {autocast_of(ir::Device::Cpu), autocast_of(ir::Device::Gpu)};
}

void set_autocast(ir::Device device, ir::Autocast autocast) {
  at::autocast::set_autocast_enabled(type_of(device), autocast.is_on);
  at::autocast::set_autocast_dtype(type_of(device), to_torch(autocast.dtype));
}

void set_autocast(ir::ByDevice<ir::Autocast> autocast) {
  for (const ir::Device device : ir::kDevices) set_autocast(device, autocast[device]);
}

bool has_autocast_kernel(const c10::OperatorHandle& op, ir::Device device) {
  return op.hasKernelForDispatchKey(
      at::autocast::get_autocast_dispatch_key_from_device_type(type_of(device)));
}

}  // namespace pliant::aten
