#include "backend/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace pliant::cpu {
namespace {

constexpr size_t kStretch = size_t{1} << 30;
constexpr size_t kUsable = kStretch - 4096;        // so that stretches never merge
constexpr size_t kInSmallPages = size_t{8} << 20;  // so that a small program stays small

char* map_stretch() {
  void* const memory =
      mmap(nullptr, kStretch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  char* const start = static_cast<char*>(memory);
  madvise(start + kInSmallPages, kStretch - kInSmallPages, MADV_HUGEPAGE);
  return start;
}

/// Releases the whole pages between two addresses.
void release(char* first, char* last) {
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  first += -reinterpret_cast<uintptr_t>(first) % page;
  last -= reinterpret_cast<uintptr_t>(last) % page;
  if (first < last) madvise(first, last - first, MADV_DONTNEED);
}

}  // namespace

void Arena::insert(char* start, Gap gap) {
  gaps_.emplace(start, gap);
  by_size_.emplace(gap.bytes, start);
  kept_ += gap.warm;
}

Arena::Gap Arena::remove(Gaps::iterator gap) {
  const Gap removed = gap->second;
  by_size_.erase({removed.bytes, gap->first});
  gaps_.erase(gap);
  kept_ -= removed.warm;
  return removed;
}

char* Arena::take(size_t bytes) {
  if (bytes > kUsable) return nullptr;
  const auto fit = by_size_.lower_bound({bytes, nullptr});
  const bool fits = fit != by_size_.end();
  char* const block = fits ? fit->second : map_stretch();
  if (block == nullptr) return nullptr;
  const Gap gap = fits ? remove(gaps_.find(block)) : Gap{kUsable, 0};
  if (gap.bytes > bytes)
    insert(block + bytes, {gap.bytes - bytes, gap.warm - std::min(bytes, gap.warm)});
  return block;
}

void Arena::give(char* block, size_t bytes) {
  Gap gap{bytes, bytes};
  if (const auto next = gaps_.find(block + bytes); next != gaps_.end()) {
    const Gap after = remove(next);
    gap = {bytes + after.bytes, bytes + after.warm};
  }
  if (auto previous = gaps_.lower_bound(block); previous != gaps_.begin()) {
    --previous;
    if (previous->first + previous->second.bytes == block) {
      const size_t before = remove(previous).bytes;
      block -= before;
      gap = {before + gap.bytes, before + gap.warm};
    }
  }
  insert(block, gap);
}

void Arena::trim(size_t limit) {
  for (auto it = gaps_.rbegin(); kept_ > limit; ++it) {
    auto& [start, gap] = *it;
    const size_t dropped = std::min(gap.warm, kept_ - limit);
    if (dropped == 0) continue;
    gap.warm -= dropped;
    kept_ -= dropped;
    release(start + gap.warm, start + gap.bytes);
  }
}

}  // namespace pliant::cpu
