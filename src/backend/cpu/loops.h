// One loop nest of a kernel, with its sizes and addresses known: the loops around the machine code.
#pragma once

#include <array>
#include <atomic>
#include <forward_list>
#include <mutex>

#include "ir/graph.h"
#include "jit/jit.h"

namespace pliant::cpu {

/// A body and the machine code made for it so far.
class BodyCode {
 public:
  struct Cursor {
    ir::DType dtype;
    int64_t unit;  // the step between neighbouring elements: their size, or 1 for an index
    std::optional<ir::PointOp> accumulates;
    bool scatters;
  };

  BodyCode(kernel::Body body, kernel::SharedCosts costs);

  [[nodiscard]] const std::vector<Cursor>& cursors() const { return cursors_; }
  [[nodiscard]] int cost() const { return cost_; }

  /// The code for these steps along the innermost loop, compiled now if it is new.
  [[nodiscard]] kernel::Function select(const int64_t* steps) const;
  [[nodiscard]] kernel::Function select(kernel::Variant variant) const {
    const kernel::Function function = find(variant);
    return function != nullptr ? function : compile(variant);
  }
  /// For a single column, where the steps do not matter.
  [[nodiscard]] kernel::Function any() const {
    return newest_.load(std::memory_order_acquire)->code->function;
  }

 private:
  struct Entry {
    kernel::Variant variant;
    std::shared_ptr<const jit::Code> code;
    const Entry* older;
  };

  [[nodiscard]] kernel::Function find(kernel::Variant variant) const;
  [[nodiscard]] kernel::Function compile(kernel::Variant variant) const;

  kernel::Body body_;
  std::vector<Cursor> cursors_;
  int cost_;
  kernel::SharedCosts costs_;
  mutable std::mutex mutex_;  // held to add an entry; finding one needs no lock
  mutable std::forward_list<Entry> entries_;
  mutable std::atomic<const Entry*> newest_ = nullptr;
};

using Pointers = std::array<char*, kernel::kMaxCursors>;
using Steps = std::array<int64_t, kernel::kMaxCursors>;

/// Work, in elements times cost, below which other threads cost more to wake than they save.
constexpr int64_t kWorkForThreads = 1 << 17;

/// Runs `task(0)` to `task(count - 1)` on torch's threads.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

class Loops {
 public:
  /// `elements` is how many the whole launch covers.
  Loops(const BodyCode& code, const int64_t* scalars, int64_t elements);

  /// Where the caller writes the steps of the next loop outwards, before `push`.
  Steps& next_steps() { return steps_[rank_]; }
  /// Adds that loop, merging it with the last one if every cursor runs straight on.
  void push(int64_t extent);
  /// Ends the nest, and picks its machine code.
  void seal();

  /// Runs with the last loop that was pushed cut from `of` to `rows`.
  void run(const Pointers& cursors, int64_t rows = 1, int64_t of = 1) const;
  /// `reach` is how many elements a scatter may write to.
  void run_on_threads(const Pointers& cursors, int threads, int64_t reach = 0) const;

 private:
  using Extents = std::array<int64_t, ir::kMaxRank + 2>;

  void run(const Pointers& cursors, const Extents& extents) const;
  [[nodiscard]] bool reduces(size_t loop) const;
  /// Whether threads may share a loop. Where a scatter's index varies, they could collide.
  [[nodiscard]] bool can_split(size_t loop, int64_t reach) const;
  [[nodiscard]] int64_t span(size_t cursor) const;

  const BodyCode* code_;
  const int64_t* scalars_;
  size_t width_;  // the number of cursors
  bool large_;
  bool turned_ = false;  // whether vectors run along the second loop, as the first is too short
  kernel::Function function_ = nullptr;
  size_t rank_ = 0;
  size_t outermost_ = 0;
  Extents extents_;  // innermost first
  std::array<Steps, ir::kMaxRank + 2> steps_;
};

}  // namespace pliant::cpu
