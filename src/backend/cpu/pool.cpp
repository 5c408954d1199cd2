#include "backend/cpu/pool.h"

#include <pthread.h>

#include <mutex>

#include "aten/torch.h"
#include "backend/cpu/arena.h"

namespace pliant::cpu {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSmallestKept = size_t{64} << 10;  // malloc recycles smaller blocks well
constexpr size_t kMostKept = size_t{512} << 20;
constexpr size_t kLargestSpare = size_t{6} << 20;

// AddressSanitizer knows the bounds of malloc's blocks alone.
#ifdef PLIANT_SANITIZE
constexpr bool kIsSanitized = true;
#else
constexpr bool kIsSanitized = false;
#endif

// Each deleter takes the data's own address, as torch's copy-on-write requires. What else it needs
// lies just before that.
c10::DataPtr from_malloc(size_t bytes) {
  const size_t total = bytes + kAlignment;
  auto* const memory = static_cast<char*>(total > bytes ? std::malloc(total) : nullptr);
  TORCH_CHECK(memory != nullptr, "pliant: can't allocate memory: you tried to allocate ", bytes,
              " bytes");
  char* const data = memory + kAlignment - reinterpret_cast<uintptr_t>(memory) % kAlignment;
  reinterpret_cast<void**>(data)[-1] = memory;
  return {data, data, [](void* freed) { std::free(static_cast<void**>(freed)[-1]); }, c10::kCPU};
}

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static auto* const pool = new Pool;  // never destroyed: tensors may outlive exit
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    const bool is_kept = !kIsSanitized && bytes >= kSmallestKept && bytes < kMostKept;
    char* const block = is_kept ? take(bytes + (-bytes % kAlignment) + kAlignment) : nullptr;
    if (block == nullptr) return from_malloc(bytes);
    return {block + kAlignment, block + kAlignment,
            [](void* freed) { instance().give(static_cast<char*>(freed) - kAlignment); },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  /// Gives the scratch block that this thread left, and leaves another in its place.
  ScratchBytes::Block exchange(ScratchBytes::Block block) {
    const auto thread = static_cast<size_t>(at::get_thread_num());
    const std::lock_guard lock(mutex_);
    if (thread >= spares_.size()) spares_.resize(thread + 1);
    return std::exchange(spares_[thread], std::move(block));
  }

  void empty() {
    std::unique_lock lock(mutex_);
    auto spares = std::exchange(spares_, {});
    lock.unlock();
    spares.clear();
    lock.lock();
    peak_ = in_use_;
    arena_.trim(0);
  }

 private:
  Pool() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  /// A block starts with its size.
  char* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    char* const block = arena_.take(bytes);
    if (block == nullptr) return nullptr;
    new (block) size_t(bytes);
    in_use_ += bytes;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give(void* block) {
    const size_t bytes = *static_cast<size_t*>(block);
    const std::lock_guard lock(mutex_);
    in_use_ -= bytes;
    arena_.give(static_cast<char*>(block), bytes);
    arena_.trim(std::min(2 * peak_, kMostKept));
  }

  std::mutex mutex_;
  Arena arena_;
  std::vector<ScratchBytes::Block> spares_;  // by thread
  size_t in_use_ = 0;
  size_t peak_ = 0;
};

}  // namespace

c10::Allocator& pool() { return Pool::instance(); }
void empty_pool() { Pool::instance().empty(); }

ScratchBytes::ScratchBytes(size_t bytes) : block_(Pool::instance().exchange({})) {
  if (block_.bytes >= bytes) return;
  block_.memory.clear();
  block_ = {pool().allocate(bytes), bytes};
}

ScratchBytes::~ScratchBytes() {
  if (!kIsSanitized && block_.bytes <= kLargestSpare) Pool::instance().exchange(std::move(block_));
}

at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order, at::ScalarType type) {
  const Dims strides = aten::dense_strides(sizes, order);
  auto bytes = static_cast<int64_t>(c10::elementSize(type));
  TORCH_CHECK(!__builtin_mul_overflow(bytes, c10::multiply_integers(sizes), &bytes),
              "Storage size calculation overflowed with sizes=", sizes);
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                                       &pool(), true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(std::move(storage)), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace pliant::cpu
