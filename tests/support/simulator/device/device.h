// A torch device, "sim", on the simulated machine. It behaves as CUDA does wherever it can.
#pragma once

#include "aten/torch.h"

namespace pliant::simulator {

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

/// Junk. Raises OutOfMemoryError if there is no room.
c10::Storage new_storage(c10::Device device, size_t bytes);
/// Where the host can reach a storage's bytes. Raises unless they are allocated, on its device.
std::byte* backdoor_of(const c10::Storage& storage);

/// The place in a generator's sequence at which one kernel starts.
struct Draw {
  uint64_t seed, offset;

  /// The kernel's numbers. Kernels that give different names get different ones.
  at::Generator on_host(std::string_view kernel = "") const;
};
/// Moves a generator on by `count` numbers: the one given, or else the device's default.
Draw draw(c10::Device device, uint64_t count, const std::optional<at::Generator>& given = {});

}  // namespace pliant::simulator
