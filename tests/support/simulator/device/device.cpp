// What torch asks of a device apart from kernels: memory, generators, streams and hooks.
#include "support/simulator/device/device.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <bit>

#include "support/simulator/controls.h"

namespace pliant::simulator {
namespace {

thread_local c10::DeviceIndex current_device = 0;

/// -1 stands for the current device.
c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "sim error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

c10::DataPtr allocate_on(c10::DeviceIndex index, size_t bytes) {
  const c10::Device device(kSim, index);
  if (bytes == 0) return {nullptr, device};
  const std::optional<Allocation> allocation = allocate(index, bytes);
  TORCH_CHECK_WITH(OutOfMemoryError, allocation, "sim out of memory. Tried to allocate ", bytes,
                   " bytes on ", device);
  void* const data = std::bit_cast<void*>(allocation->address);
  return {data, data, [](void* data) { release(reinterpret_cast<uint64_t>(data)); }, device};
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device, bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::copy_n(backdoor_of(from), bytes, backdoor_of(to));
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Usage used = usage(resolve(index));
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = used.now;
    stats.allocated_bytes[0].peak = used.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex index) override { reset_peak(resolve(index)); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const Usage used = usage(resolve(index));
    return {used.capacity - std::min(used.now, used.capacity), used.capacity};
  }
};

/// Ordinary memory of the host, which is only remembered to be pinned.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = c10::GetAllocator(at::kCPU)->allocate(std::max<size_t>(bytes, 1));
    void* const data = memory.get();
    const std::lock_guard lock(mutex);
    blocks.emplace(data, std::move(memory));
    return {data, data, unpin, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void unpin(void* data) {
    const std::lock_guard lock(mutex);
    blocks.erase(data);
  }
  static bool holds(const void* data) {
    const std::lock_guard lock(mutex);
    return blocks.contains(data);
  }

  static inline std::mutex mutex;
  // NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
  static inline auto& blocks = *new std::unordered_map<const void*, c10::DataPtr>;
};

// Never destroyed, as tensors outlive statics.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
auto* const allocator = new Allocator;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
auto* const pinned_allocator = new PinnedAllocator;

struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kSim, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { next = {seed, 0}; }
  uint64_t current_seed() const override { return next.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return next.seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    next.offset = offset;
  }
  uint64_t get_offset() const override { return next.offset; }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof next, "RNG state is wrong size");
    std::memcpy(&next, state.data(), sizeof next);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof next}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), &next, sizeof next);
    return state.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* const clone = new Generator(device().index());
    clone->next = next;
    return clone;
  }

  Draw next{c10::default_rng_seed_val, 0};
};

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = new std::array<at::Generator, kDevices>{
      at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return (*generators)[resolve(index)];
}

/// Apart, as torch 2.11 has no such method to override.
struct KnowsOfGraphs : c10::impl::DeviceGuardImplInterface {
  // NOLINTNEXTLINE(modernize-use-override)
  bool isStreamCapturing(const c10::Stream&) const { return is_capturing_graph(); }
};

/// A stream's id is its handle. Work is done as it is given, so events have nothing to do.
struct Guard final : KnowsOfGraphs {
  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolve(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kSim, std::exchange(current_device, resolve(device.index()))};
  }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kSim, resolve(device.index())}, id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, std::bit_cast<c10::StreamId>(current_stream(resolve(device.index()))));
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last = 0x1000;  // CUDA gives small handles a meaning
    return stream(device, last += 0x10);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    set_current_stream(before.device_index(), getStreamNativeHandle(stream));
    return before;
  }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return std::bit_cast<void*>(stream.id());
  }
  bool queryStream(const c10::Stream&) const override { return true; }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 0; }

  void synchronizeStream(const c10::Stream&) const override { ++counters().waits; }
  void synchronizeEvent(void*) const override { ++counters().waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++counters().waits; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { current_device = resolve(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_device, resolve(index));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve(index));
  }
  c10::Device getDeviceFromPtr(void* data) const override {
    const std::optional<Allocation> allocation = find_allocation(reinterpret_cast<uint64_t>(data));
    TORCH_CHECK(allocation, "the pointer is not to the memory of a sim device");
    return {kSim, static_cast<c10::DeviceIndex>(allocation->device)};
  }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr data = allocate_on(storage.device().index(), bytes);
    allocator->copy_data(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
[[maybe_unused]] const bool is_registered = [] {
  c10::register_privateuse1_backend("sim");
  c10::SetAllocator(kSim, allocator);
  c10::impl::registerDeviceGuard(kSim, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace

c10::Storage new_storage(c10::Device device, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, allocate_on(resolve(device.index()), bytes),
          allocator, /*resizable=*/true};
}

std::byte* backdoor_of(const c10::Storage& storage) {
  if (storage.nbytes() == 0) return nullptr;
  const auto address = reinterpret_cast<uint64_t>(storage.data());
  const std::optional<Allocation> found = find_allocation(address);
  TORCH_CHECK(found && found->device == storage.device().index() &&
                  address + storage.nbytes() <= found->address + found->bytes,
              "sim error: a storage is not within an allocation of ", storage.device());
  return backdoor_of(storage.data());
}

at::Generator Draw::on_host(std::string_view kernel) const {
  const uint64_t start = c10::twang_mix64(seed ^ std::hash<std::string_view>()(kernel));
  return at::detail::createCPUGenerator(c10::twang_mix64(start + offset));
}

Draw draw(c10::Device device, uint64_t count, const std::optional<at::Generator>& given) {
  at::Generator generator = given && given->defined() ? *given : default_generator(device.index());
  TORCH_CHECK(generator.device().type() == kSim,
              "Expected a 'sim' device type for generator but found '", generator.device().type(),
              "'");
  const std::lock_guard lock(generator.mutex());
  Draw& next = generator.get<Generator>()->next;
  return std::exchange(next, {next.seed, next.offset + (count + 3) / 4 * 4});
}

// For tests/support/simulated.py, as Python has no way to the default generators in torch 2.11.
extern "C" [[gnu::visibility("default")]] Draw* pliant_simulator_generator_state(int device) {
  return &default_generator(device).get<Generator>()->next;
}

}  // namespace pliant::simulator
