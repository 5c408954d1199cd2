#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace pliant::kernel {

/// What compiling has cost, and what the disk cache has spared.
struct Costs {
  std::atomic<double> seconds = 0;
  std::atomic<int64_t> cache_hits = 0;
};

/// Those of one function, whichever thread bears them.
using SharedCosts = std::shared_ptr<Costs>;

}  // namespace pliant::kernel
