#include "runtime/pool.h"

#include <pthread.h>

#include <deque>
#include <mutex>

namespace pliant::runtime {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSmallestKept = size_t{64} << 10;  // malloc recycles smaller blocks well
constexpr size_t kMostKept = size_t{512} << 20;
constexpr size_t kMostBlocks = 256;

/// The start of every allocation.
struct Block {
  size_t capacity;

  static Block* make(size_t capacity) {
    const size_t total = capacity + sizeof(Block) + kAlignment;
    void* memory = total > capacity ? std::malloc(total) : nullptr;
    TORCH_CHECK(memory != nullptr, "pliant: can't allocate memory: you tried to allocate ",
                capacity, " bytes");
    return new (memory) Block{capacity};
  }

  void* data() {
    char* const first = reinterpret_cast<char*>(this + 1);
    return first + (-reinterpret_cast<uintptr_t>(first) % kAlignment);
  }
};

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static auto* const pool = new Pool;  // never destroyed: tensors may outlive exit
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    if (bytes < kSmallestKept) {
      Block* block = Block::make(bytes);
      return {block->data(), block, std::free, c10::kCPU};
    }
    Block* block = take(bytes);
    return {block->data(), block, [](void* freed) { instance().give(static_cast<Block*>(freed)); },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    peak_ = in_use_;
    trim(0);
  }

 private:
  Pool() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  Block* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    // The block freed last is the likeliest to be in cache. One that is far too large is left.
    const auto fits = [&](const Block* block) {
      return block->capacity >= bytes && block->capacity / 2 <= bytes;
    };
    Block* block = nullptr;
    if (const auto it = std::ranges::find_if(kept_, fits); it != kept_.end()) {
      block = *it;
      kept_bytes_ -= block->capacity;
      kept_.erase(it);
    } else {
      block = Block::make(bytes);
    }
    in_use_ += block->capacity;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give(Block* block) {
    const std::lock_guard lock(mutex_);
    in_use_ -= block->capacity;
    kept_bytes_ += block->capacity;
    kept_.push_front(block);
    trim(std::min(2 * peak_, kMostKept));
  }

  void trim(size_t limit) {
    for (; kept_bytes_ > limit || kept_.size() > kMostBlocks; kept_.pop_back()) {
      kept_bytes_ -= kept_.back()->capacity;
      std::free(kept_.back());
    }
  }

  std::mutex mutex_;
  std::deque<Block*> kept_;  // newest first
  size_t kept_bytes_ = 0;
  size_t in_use_ = 0;
  size_t peak_ = 0;
};

}  // namespace

c10::Allocator& pool() { return Pool::instance(); }
void empty_pool() { Pool::instance().empty(); }

}  // namespace pliant::runtime
