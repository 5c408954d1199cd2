#include "backend/cpu/balance.h"

#include <numeric>

#include "aten/torch.h"
#include "backend/cpu/loops.h"

namespace pliant::cpu {

int64_t threads_for(double work) {
  constexpr double kWorkPerThread = 1 << 17;
  if (work < 2 * kWorkPerThread || at::in_parallel_region()) return 1;
  return static_cast<int64_t>(std::min<double>(work / kWorkPerThread, at::get_num_threads()));
}

void run_tasks(int64_t count, int64_t threads, const std::function<void(int64_t)>& task) {
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  if (count == threads) return parallel_for(threads, task);
  struct alignas(64) Run {  // a cache line each
    std::atomic<int64_t> taken;
  };
  std::vector<Run> runs(threads);
  parallel_for(threads, [&](int64_t thread) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t owner = (thread + turn) % threads;
      const int64_t first = count * owner / threads;
      const int64_t end = count * (owner + 1) / threads;
      for (int64_t i = first + runs[owner].taken++; i < end; i = first + runs[owner].taken++)
        task(i);
    }
  });
}

void run_shares(std::span<const double> costs, int64_t shares, int64_t threads,
                const ShareTask& task) {
  if (threads == 1) return task(0, 0, std::ssize(costs));
  const double each = std::reduce(costs.begin(), costs.end()) / static_cast<double>(shares);
  // A piece goes to the share that holds its middle.
  std::vector<int64_t> cuts(shares + 1, std::ssize(costs));
  int64_t share = 0;
  double before = 0;
  for (int64_t i = 0; i < std::ssize(costs); before += costs[i++]) {
    while (share < shares && static_cast<double>(share) * each <= before + costs[i] / 2)
      cuts[share++] = i;
  }
  run_tasks(shares, threads, [&](int64_t i) {
    if (cuts[i] < cuts[i + 1]) task(i, cuts[i], cuts[i + 1]);
  });
}

}  // namespace pliant::cpu
