// Divides pieces of unequal cost among torch's threads.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace pliant::cpu {

/// How many threads this much work repays, counted in multiply-adds.
int64_t threads_for(double work);

/// Runs `task(0)` to `task(count - 1)`. Each thread has a run of its own, whose data its cache may
/// hold from the step before, and then helps with the others.
void run_tasks(int64_t count, int64_t threads, const std::function<void(int64_t)>& task);

/// Receives the number of a share, and its pieces from `first` up to `last`.
using ShareTask = std::function<void(int64_t share, int64_t first, int64_t last)>;

/// Cuts the pieces into `shares` runs of about equal cost, and runs each that is not empty on
/// whichever of `threads` threads is free. The cuts depend on the costs alone.
void run_shares(std::span<const double> costs, int64_t shares, int64_t threads,
                const ShareTask& task);

}  // namespace pliant::cpu
