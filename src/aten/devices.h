// Torch's devices as the graph sees them, and the autocast of each.
#pragma once

#include "aten/torch.h"
#include "ir/callee.h"

namespace pliant::aten {

/// The library that tests name to stand in for CUDA's driver, or null.
const char* test_driver();

/// CUDA, or else the device of that library.
c10::DeviceType gpu_type();

inline ir::Device kind_of(c10::Device device) {
  return device.is_cpu() ? ir::Device::Cpu : ir::Device::Gpu;
}
inline c10::DeviceType type_of(ir::Device device) {
  return device == ir::Device::Cpu ? c10::kCPU : gpu_type();
}

/// The GPU that `device="cuda"` means on this thread.
c10::Device current_gpu();

ir::Autocast autocast_of(ir::Device device);
ir::ByDevice<ir::Autocast> current_autocast();
void set_autocast(ir::Device device, ir::Autocast autocast);
void set_autocast(ir::ByDevice<ir::Autocast> autocast);
/// Whether that device's autocast has a kernel for the op, be it on or off.
bool has_autocast_kernel(const c10::OperatorHandle& op, ir::Device device);

}  // namespace pliant::aten
