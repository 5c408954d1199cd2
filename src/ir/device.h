#pragma once

#include <array>
#include <cstdint>

namespace pliant::ir {

/// Where a value lies. A graph uses at most one GPU, and does not say which.
enum class Device : uint8_t { Cpu, Gpu };
constexpr std::array kDevices = {Device::Cpu, Device::Gpu};

template <class T>
struct ByDevice {
  T cpu, gpu;

  [[nodiscard]] const T& operator[](Device device) const {
    return device == Device::Cpu ? cpu : gpu;
  }
  friend bool operator==(const ByDevice&, const ByDevice&) = default;
};

}  // namespace pliant::ir
