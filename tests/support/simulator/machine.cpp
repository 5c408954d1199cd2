#include "support/simulator/machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "support/simulator/controls.h"

namespace pliant::simulator {
namespace {

constexpr size_t kAddressSpace = size_t{64} << 30;
constexpr size_t kAlignment = 512;
/// A block of this size is made of whole pages, which go back to the system when it is freed.
constexpr size_t kLarge = size_t{1} << 20;
constexpr size_t kPage = size_t{64} << 10;  // a multiple of any system's
constexpr int kJunk = 0xFF;                 // NaN in every floating type

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/// With the gap. There are four sizes to each power of two.
size_t block_size(size_t bytes) {
  return round_up(bytes + kAlignment, std::max(kAlignment, std::bit_floor(bytes) / 4));
}

void require(bool has_worked) {
  if (has_worked) return;
  std::perror("cannot map the simulated memory");
  std::abort();
}

std::byte* map(int file, int protection) {
  void* const start = mmap(nullptr, kAddressSpace, protection, MAP_SHARED | MAP_NORESERVE, file, 0);
  require(start != MAP_FAILED);
  // A forked child would write to its parent's pages. It has no use of a real GPU either.
  madvise(start, kAddressSpace, MADV_DONTFORK);
  madvise(start, kAddressSpace, MADV_DONTDUMP);
  return static_cast<std::byte*>(start);
}

struct Memory {
  Memory() {
    const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
    require(file >= 0 && ftruncate(file, kAddressSpace) == 0);
    start = reinterpret_cast<uint64_t>(map(file, PROT_NONE));
    backdoor = map(file, PROT_READ | PROT_WRITE);
    close(file);
  }

  /// The offset of a block of this size.
  std::optional<size_t> take(size_t size) {
    if (std::vector<size_t>& spare = freed[size]; !spare.empty()) {
      const size_t offset = spare.back();
      spare.pop_back();
      return offset;
    }
    const size_t offset = round_up(used, size >= kLarge ? kPage : kAlignment);
    if (offset + size > kAddressSpace) return std::nullopt;
    used = offset + size;
    return offset;
  }

  uint64_t start;
  std::byte* backdoor;
  std::mutex mutex;  // for the rest
  size_t used = kPage;
  std::unordered_map<size_t, std::vector<size_t>> freed;  // offsets by size of block
  std::map<uint64_t, Allocation> live;
  std::array<Usage, kDevices> usage;
};

Memory& memory() {
  static auto* const memory = new Memory;  // never destroyed, as tensors outlive statics
  return *memory;
}

thread_local std::array<void*, kDevices> current_streams;
std::atomic<bool> capturing_graph;

}  // namespace

std::optional<Allocation> allocate(int device, size_t bytes) {
  if (bytes >= kAddressSpace) return std::nullopt;
  Memory& all = memory();
  std::unique_lock lock(all.mutex);
  Usage& usage = all.usage.at(device);
  if (usage.now + bytes > usage.capacity) return std::nullopt;
  const std::optional<size_t> offset = all.take(block_size(bytes));
  if (!offset) return std::nullopt;
  usage.now += bytes;
  usage.peak = std::max(usage.peak, usage.now);
  const Allocation allocation{all.start + *offset, all.backdoor + *offset, bytes, device};
  all.live.emplace(allocation.address, allocation);
  lock.unlock();
  std::memset(allocation.backdoor, kJunk, bytes);
  return allocation;
}

void release(uint64_t address) {
  Memory& all = memory();
  const std::lock_guard lock(all.mutex);
  const Allocation allocation = all.live.at(address);
  all.live.erase(address);
  all.usage[allocation.device].now -= allocation.bytes;
  const size_t size = block_size(allocation.bytes);
  if (size >= kLarge) madvise(allocation.backdoor, size, MADV_REMOVE);
  all.freed[size].push_back(address - all.start);
}

std::optional<Allocation> find_allocation(uint64_t address) {
  Memory& all = memory();
  const std::lock_guard lock(all.mutex);
  const auto next = all.live.upper_bound(address);
  if (next == all.live.begin()) return std::nullopt;
  const Allocation& allocation = std::prev(next)->second;
  if (address - allocation.address >= allocation.bytes) return std::nullopt;
  return allocation;
}

std::byte* backdoor_of(const void* address) {
  if (!address) return nullptr;
  return memory().backdoor + (reinterpret_cast<uint64_t>(address) - memory().start);
}

Usage usage(int device) {
  const std::lock_guard lock(memory().mutex);
  return memory().usage.at(device);
}

void reset_peak(int device) {
  const std::lock_guard lock(memory().mutex);
  Usage& usage = memory().usage.at(device);
  usage.peak = usage.now;
}

void set_capacity(int device, size_t bytes) {
  const std::lock_guard lock(memory().mutex);
  memory().usage.at(device).capacity = bytes;
}

void* current_stream(int device) { return current_streams.at(device); }
void set_current_stream(int device, void* stream) { current_streams.at(device) = stream; }

bool is_capturing_graph() { return capturing_graph; }
void set_capturing_graph(bool is_capturing) { capturing_graph = is_capturing; }

Counters& counters() {
  static Counters counters;
  return counters;
}

// For tests/support/simulated.py.
#pragma GCC visibility push(default)
extern "C" {
int64_t pliant_simulator_launches() { return counters().launches; }
int64_t pliant_simulator_waits() { return counters().waits; }
void pliant_simulator_set_capacity(int device, size_t bytes) { set_capacity(device, bytes); }
void pliant_simulator_set_capturing_graph(bool is_capturing) { set_capturing_graph(is_capturing); }
}
#pragma GCC visibility pop

}  // namespace pliant::simulator
