#pragma once

#include "support/simulator/ptx/program.h"

namespace pliant::simulator::ptx {

struct Launch {
  int device;
  Extent grid;
  Extent block;
  size_t dynamic_bytes;
  void* const* parameters;
  uint64_t seed;  // decides the order of blocks, warps and lanes
};

/// Runs every block, or throws a `Fault` that says what went wrong and where. The sizes must be
/// within the driver's limits.
void run(const Kernel& kernel, const Launch& launch);

}  // namespace pliant::simulator::ptx
