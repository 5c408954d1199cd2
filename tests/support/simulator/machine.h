// A simulated machine with two GPUs: their memory, streams and counters. The stand-in for CUDA's
// driver and the torch device both rest on it. All of it is thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace pliant::simulator {

constexpr int kDevices = 2;

/// The host faults if it touches `address`. The same bytes can be reached at `backdoor`.
struct Allocation {
  uint64_t address;
  std::byte* backdoor;
  size_t bytes;
  int device;
};

/// Aligned to 512 bytes and filled with junk, with a gap before the next. Nothing if the device has
/// no room.
std::optional<Allocation> allocate(int device, size_t bytes);
void release(uint64_t address);
/// The live allocation that holds this address.
std::optional<Allocation> find_allocation(uint64_t address);

/// The stream that torch has current on this thread, as the driver is given it. Null for the
/// default.
void* current_stream(int device);
/// Whether a test has said that the streams are being captured into a CUDA graph.
bool is_capturing_graph();

struct Counters {
  std::atomic<int64_t> launches;  // of PTX
  std::atomic<int64_t> waits;     // of the host for a device
};
Counters& counters();

}  // namespace pliant::simulator
