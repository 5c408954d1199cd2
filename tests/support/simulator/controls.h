// What torch's device and the tests can do to the simulated machine, beyond what its driver can.
#pragma once

#include "support/simulator/machine.h"

namespace pliant::simulator {

/// Where the host can reach the byte at this address, allocated or not. Null stays null.
std::byte* backdoor_of(const void* address);

/// In bytes that were asked for, so gaps are free.
struct Usage {
  size_t now = 0;
  size_t peak = 0;
  size_t capacity = size_t{8} << 30;
};
Usage usage(int device);
void reset_peak(int device);
/// Allocations that already exceed it stay.
void set_capacity(int device, size_t bytes);

/// For this thread.
void set_current_stream(int device, void* stream);
void set_capturing_graph(bool is_capturing);

}  // namespace pliant::simulator
