#include "backend/cpu/launch.h"

#include <deque>

#include "aten/tensors.h"
#include "backend/cpu/pool.h"

namespace pliant::cpu {
namespace {

// A block of rows has about this many elements in its widest loop nest, so that it stays in L1.
constexpr int64_t kBlockElements = 2048;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kBoundless = int64_t{1} << 56;  // elements

/// An input that a kernel writes has been made unique, if it was copy-on-write.
char* data_of(const backend::Slot& slot) {
  return static_cast<char*>(const_cast<void*>(slot.tensor().unsafeGetTensorImpl()->data()));
}

}  // namespace

KernelLauncher::KernelLauncher(const plan::Launch& step, const kernel::SharedCosts& costs)
    : step_(step) {
  for (const plan::Launch::LoopNest& nest : step.nests) {
    nests_.push_back({nest, std::make_unique<BodyCode>(nest.body, costs)});
    std::ignore = nests_.back().code->select(nest.expected);
  }
}

void KernelLauncher::allocate_results(Frame& frame) const {
  for (const plan::Launch::Result& result : step_.results) {
    backend::Slot& slot = frame.slots[result.slot];
    if (result.takes_over != plan::kNone) {
      slot = frame.slots[result.takes_over];
      continue;
    }
    slot.own(allocate(frame.values_of(result.sizes), result.order, aten::to_torch(result.dtype)));
    if (result.accumulates)
      kernel::reset(*result.accumulates, result.dtype, data_of(slot), slot.owned.numel());
  }
}

void KernelLauncher::locate(const LoopNest& nest, const Frame& frame, Pointers& cursors) {
  for (size_t s = 0; s < nest.cursors.size(); ++s) {
    const Cursor& cursor = nest.cursors[s];
    const auto base =
        reinterpret_cast<intptr_t>(cursor.slot >= 0 ? data_of(frame.slots[cursor.slot]) : nullptr);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): an index cursor is a number in a pointer's place
    cursors[s] = reinterpret_cast<char*>(base + frame.registers[cursor.offset] *
                                                    nest.code->cursors()[s].unit);
  }
}

void KernelLauncher::fill_steps(const LoopNest& nest, size_t loop, const int64_t* r, Steps& steps) {
  for (size_t s = 0; s < nest.cursors.size(); ++s)
    steps[s] = r[nest.cursors[s].strides[loop]] * nest.code->cursors()[s].unit;
}

void KernelLauncher::push_loops(const LoopNest& nest, size_t outermost, const int64_t* r,
                                Loops& loops) {
  for (size_t loop = nest.extents.size(); loop-- > outermost;) {
    fill_steps(nest, loop, r, loops.next_steps());
    loops.push(r[nest.extents[loop]]);
  }
}

/// One run of a kernel with several loop nests. The inner shared loops merge into rows, as far as
/// the cursors allow; an item of work is a block of those rows at one index of the outer shared
/// loops.
class KernelLauncher::Blocks {
 public:
  Blocks(const KernelLauncher& launch, const Frame& frame, int threads)
      : launch_(launch),
        r_(frame.registers.data()),
        extents_(aten::values_of(launch.nests_[0].extents, r_)),
        outer_(launch.step_.shared - 1),
        row_loop_(outer_),
        rows_(extents_[outer_]) {
    extents_.resize(launch.step_.shared);
    all_rows_ = c10::multiply_integers(extents_);
    if (all_rows_ == 0) return;
    merge_rows();
    int64_t widest = 1;
    for (const LoopNest& nest : launch.nests_)
      widest = std::max(widest, r_[nest.elements] / all_rows_);
    block_ = std::clamp<int64_t>(kBlockElements / widest, 1, rows_);
    // With too few rows to share out, the threads share each loop nest of each row.
    threads_in_nest_ = all_rows_ < 4L * threads ? threads : 1;
    threads_ = threads / threads_in_nest_;
    for (const Scratch& scratch : launch.step_.scratch) {
      const int64_t size = block_ * r_[scratch.row_elements] * bytes(scratch.dtype);
      scratch_at_.push_back(scratch_at_.back() + (size + kCacheLine - 1) / kCacheLine * kCacheLine);
    }
    for (const LoopNest& nest : launch.nests_) {
      if (r_[nest.elements] > 0) prepare(nests_.emplace_back(nest, r_), frame);
    }
  }

  void run() const {
    if (all_rows_ == 0) return;
    const int64_t blocks = (rows_ + block_ - 1) / block_;
    const int64_t items = all_rows_ / rows_ * blocks;
    const int64_t count = std::min<int64_t>(threads_, items);
    const auto task = [&](int64_t k) {
      const c10::DataPtr scratch = pool().allocate(scratch_at_.back());
      for (int64_t item = items * k / count; item < items * (k + 1) / count; ++item) {
        run_block(item / blocks, item % blocks * block_, static_cast<char*>(scratch.get()));
      }
    };
    count == 1 ? task(0) : parallel_for(count, task);
  }

 private:
  struct Prepared {
    Prepared(const LoopNest& nest, const int64_t* r)
        : nest(nest),
          scalars(aten::values_of(nest.scalars, r)),
          loops(*nest.code, scalars.data(), r[nest.elements]) {}
    const LoopNest& nest;
    Dims scalars;
    Loops loops;
    Pointers start;
    Steps row_steps;
  };

  void merge_rows() {
    const auto runs_on = [&](const LoopNest& nest) {
      return std::ranges::all_of(nest.cursors, [&](const Cursor& cursor) {
        return cursor.scratch >= 0 ||
               r_[cursor.strides[outer_ - 1]] == r_[cursor.strides[row_loop_]] * rows_;
      });
    };
    for (; outer_ > 0; rows_ *= extents_[--outer_]) {
      if (rows_ == 1) {
        row_loop_ = outer_ - 1;
      } else if (extents_[outer_ - 1] != 1 && !std::ranges::all_of(launch_.nests_, runs_on)) {
        return;
      }
    }
  }

  void prepare(Prepared& prepared, const Frame& frame) const {
    const LoopNest& nest = prepared.nest;
    locate(nest, frame, prepared.start);
    for (size_t s = 0; s < nest.cursors.size(); ++s) {
      const Cursor& cursor = nest.cursors[s];
      prepared.row_steps[s] =
          r_[cursor.strides[cursor.scratch >= 0 ? launch_.step_.shared - 1 : row_loop_]] *
          nest.code->cursors()[s].unit;
    }
    push_loops(nest, launch_.step_.shared, r_, prepared.loops);
    prepared.loops.next_steps() = prepared.row_steps;
    prepared.loops.push(block_);
    prepared.loops.seal();
  }

  void run_block(int64_t outer, int64_t first_row, char* scratch) const {
    const int64_t rows = std::min(block_, rows_ - first_row);
    std::array<int64_t, ir::kMaxRank> index;
    for (size_t loop = outer_; loop-- > 0; outer /= extents_[loop])
      index[loop] = outer % extents_[loop];
    for (size_t k = 0; k < launch_.step_.scratch.size(); ++k) {
      const Scratch& buffer = launch_.step_.scratch[k];
      if (buffer.accumulates)
        kernel::reset(*buffer.accumulates, buffer.dtype, scratch + scratch_at_[k],
                      rows * r_[buffer.row_elements]);
    }
    for (const Prepared& prepared : nests_) {
      const LoopNest& nest = prepared.nest;
      Pointers at;
      for (size_t s = 0; s < nest.cursors.size(); ++s) {
        const Cursor& cursor = nest.cursors[s];
        if (cursor.scratch >= 0) {
          at[s] =
              scratch + scratch_at_[cursor.scratch] + reinterpret_cast<intptr_t>(prepared.start[s]);
          continue;
        }
        at[s] = prepared.start[s] + first_row * prepared.row_steps[s];
        for (size_t loop = 0; loop < outer_; ++loop)
          at[s] += index[loop] * r_[cursor.strides[loop]] * nest.code->cursors()[s].unit;
      }
      if (threads_in_nest_ > 1 && rows == block_ &&
          r_[nest.elements] / all_rows_ * nest.code->cost() >= kWorkForThreads) {
        prepared.loops.run_on_threads(at, threads_in_nest_);
      } else {
        prepared.loops.run(at, rows, block_);
      }
    }
  }

  const KernelLauncher& launch_;
  const int64_t* r_;
  Dims extents_;     // of the shared loops
  size_t outer_;     // how many of those did not merge into the rows
  size_t row_loop_;  // the one whose strides step from row to row
  int64_t rows_;
  int64_t all_rows_ = 0;
  int64_t block_ = 1;
  int threads_ = 1;
  int threads_in_nest_ = 1;
  Dims scratch_at_ = {0};
  std::deque<Prepared> nests_;
};

void KernelLauncher::run(Frame& frame) const {
  allocate_results(frame);
  compute(frame);
}

void KernelLauncher::run_after(Frame& frame, int64_t row, int64_t sheet,
                               const std::function<bool(const Finish&)>& produce) const {
  enum Level : uint8_t { kColumns, kRows, kSheets };
  allocate_results(frame);
  const int64_t* r = frame.registers.data();
  const LoopNest& nest = nests_[0];
  const size_t width = nest.cursors.size();
  // The loops of each level must merge into one.
  std::array<Steps, 3> steps{};
  std::array<int64_t, 3> extents = {1, 1, 1};
  bool merges = r[nest.elements] > 0;
  int64_t inside = 1;
  for (size_t loop = nest.extents.size(); merges && loop-- > 0; inside *= r[nest.extents[loop]]) {
    if (r[nest.extents[loop]] == 1) continue;
    const Level level = inside < row ? kColumns : (inside < sheet ? kRows : kSheets);
    Steps own;
    fill_steps(nest, loop, r, own);
    if (extents[level] == 1) std::copy_n(own.begin(), width, steps[level].begin());
    for (size_t s = 0; s < width; ++s) merges &= own[s] == steps[level][s] * extents[level];
    extents[level] *= r[nest.extents[loop]];
  }

  Finish finish;
  Pointers start;
  const Dims scalars = aten::values_of(nest.scalars, r);
  if (merges && row > 1) {
    locate(nest, frame, start);
    finish = [&, function = nest.code->select(steps[kColumns].data())](const Patch& patch) {
      Pointers at;
      for (size_t s = 0; s < width; ++s) {
        at[s] = start[s] + patch.sheet * steps[kSheets][s] + patch.row * steps[kRows][s] +
                patch.column * steps[kColumns][s];
      }
      function(at.data(), steps[kRows].data(), steps[kColumns].data(), scalars.data(), patch.rows,
               patch.columns);
    };
  }
  if (!produce(finish) || !finish) compute(frame);
}

void KernelLauncher::compute(Frame& frame) const {
  const int64_t* r = frame.registers.data();
  double work = 0;
  for (const LoopNest& nest : nests_)
    work += static_cast<double>(r[nest.elements]) * nest.code->cost();
  int threads = 1;
  if (work >= kWorkForThreads) {
    frame.starting_long_work();
    threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  }
  if (work == 0) return;
  if (step_.shared > 0) {
    Blocks(*this, frame, threads).run();
    return;
  }
  const LoopNest& nest = nests_[0];
  const Dims scalars = aten::values_of(nest.scalars, r);
  Loops loops(*nest.code, scalars.data(), r[nest.elements]);
  push_loops(nest, 0, r, loops);
  loops.seal();
  Pointers cursors;
  locate(nest, frame, cursors);
  if (threads == 1) return loops.run(cursors);
  // Threads that each scatter into a target of their own add up all of it in the end, which would
  // touch more of an input than the program does.
  const Cursor& written = nest.cursors.back();
  loops.run_on_threads(
      cursors, threads,
      step_.in_place ? kBoundless : frame.slots[written.slot].tensor().numel() - r[written.offset]);
}

}  // namespace pliant::cpu
