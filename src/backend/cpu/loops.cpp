#include "backend/cpu/loops.h"

#include "backend/cpu/pool.h"

namespace pliant::cpu {
namespace {

using kernel::Stride;
using Code = kernel::Instruction::Code;

// Past this many, one variant that takes any steps serves the rest.
constexpr ptrdiff_t kMaxVariants = 8;
// A smaller nest keeps an innermost loop of one element, rather than compile for another loop.
constexpr int64_t kManyElements = 4096;
// Rows this short, such as points or boxes, would leave most lanes of a vector idle. A reduction
// pays more for each row: to add up its lanes, or to wait for the store of the row before.
constexpr int64_t kNarrowRow = 3;
constexpr int64_t kNarrowReducedRow = 7;
constexpr int64_t kNarrowReducedColumns = 15;
constexpr int64_t kFewestTurnedRows = 32;
// So many are taken at a time, to be still in cache for their next column.
constexpr int64_t kTurnedRows = 512;

}  // namespace

BodyCode::BodyCode(kernel::Body body, kernel::SharedCosts costs)
    : body_(std::move(body)), cost_(kernel::cost(body_)), costs_(std::move(costs)) {
  for (const kernel::Instruction& step : body_) {
    if (!step.has_cursor()) continue;
    cursors_.push_back({step.dtype, step.code == Code::Index ? 1 : bytes(step.dtype),
                        step.code == Code::Accumulate ? std::optional(step.op) : std::nullopt,
                        step.writes() && step.index() >= 0});
  }
}

kernel::Function BodyCode::select(const int64_t* steps) const {
  kernel::Variant variant;
  for (size_t s = 0; s < cursors_.size(); ++s) {
    variant.set(s, steps[s] == cursors_[s].unit
                       ? Stride::Unit
                       : (steps[s] == 0 ? Stride::Still : Stride::Strided));
  }
  return select(variant);
}

kernel::Function BodyCode::find(kernel::Variant variant) const {
  for (const Entry* entry = newest_.load(std::memory_order_acquire); entry != nullptr;
       entry = entry->older) {
    if (entry->variant == variant) return entry->code->function;
  }
  return nullptr;
}

kernel::Function BodyCode::compile(kernel::Variant variant) const {
  const std::lock_guard lock(mutex_);
  if (std::ranges::distance(entries_) >= kMaxVariants) {
    for (size_t s = 0; s < cursors_.size(); ++s) {
      if (!cursors_[s].accumulates || variant[s] != Stride::Still) variant.set(s, Stride::Strided);
    }
  }
  if (const kernel::Function function = find(variant)) return function;
  const Entry& entry = entries_.emplace_front(
      Entry{variant, jit::compile(body_, variant, costs_.get()), newest_.load()});
  newest_.store(&entry, std::memory_order_release);
  return entry.code->function;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  // at::parallel_for is a template, and would need this library to be built with torch's OpenMP.
  const auto run = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; ++i)
      (**static_cast<const std::function<void(int64_t)>**>(context))(i);
  };
  const auto* context = &task;
  TORCH_CHECK(torch_parallel_for(0, count, 1, run, static_cast<void*>(&context)) == 0,
              "pliant: a kernel failed on a thread");
}

// The arrays are large, so they are left as they are until they are used.
Loops::Loops(const BodyCode& code, const int64_t* scalars, int64_t elements)
    : code_(&code),
      scalars_(scalars),
      width_(code.cursors().size()),
      large_(elements >= kManyElements) {}

void Loops::push(int64_t extent) {
  if (extent == 1 && (rank_ > 0 || large_)) return;
  bool merges = rank_ > 0 && extents_[rank_ - 1] > 1;
  for (size_t s = 0; merges && s < width_; ++s)
    merges = steps_[rank_][s] == steps_[rank_ - 1][s] * extents_[rank_ - 1];
  if (merges) {
    extents_[rank_ - 1] *= extent;
  } else {
    extents_[rank_++] = extent;
  }
  outermost_ = rank_ - 1;
}

void Loops::seal() {
  for (; rank_ < 2; ++rank_) {
    extents_[rank_] = 1;
    std::fill_n(steps_[rank_].begin(), width_, 0);
  }
  // A scatter keeps its order, by which the last write wins.
  turned_ = large_ && extents_[1] >= kFewestTurnedRows && !code_->cursors().back().scatters &&
            extents_[0] <= (reduces(1) ? kNarrowReducedColumns
                                       : (reduces(0) ? kNarrowReducedRow : kNarrowRow));
  const size_t along = turned_ ? 1 : 0;
  function_ = extents_[along] == 1 ? code_->any() : code_->select(steps_[along].data());
}

void Loops::run(const Pointers& cursors, int64_t rows, int64_t of) const {
  if (rows == of) {
    run(cursors, extents_);
    return;
  }
  Extents extents = extents_;
  extents[outermost_] = extents[outermost_] / of * rows;
  run(cursors, extents);
}

void Loops::run(const Pointers& cursors, const Extents& extents) const {
  const auto tile = [&](const Pointers& at) {
    if (!turned_)
      return function_(at.data(), steps_[1].data(), steps_[0].data(), scalars_, extents[1],
                       extents[0]);
    for (int64_t row = 0; row < extents[1]; row += kTurnedRows) {
      Pointers from;
      for (size_t s = 0; s < width_; ++s) from[s] = at[s] + row * steps_[1][s];
      function_(from.data(), steps_[0].data(), steps_[1].data(), scalars_, extents[0],
                std::min(kTurnedRows, extents[1] - row));
    }
  };
  tile(cursors);
  if (rank_ == 2) return;
  Pointers at = cursors;
  Extents index{};
  for (size_t loop = 2; loop < rank_;) {
    const bool wraps = ++index[loop] == extents[loop];
    for (size_t s = 0; s < width_; ++s) at[s] += steps_[loop][s] * (wraps ? 1 - extents[loop] : 1);
    if (wraps) {
      index[loop++] = 0;
    } else {
      tile(at);
      loop = 2;
    }
  }
}

bool Loops::reduces(size_t loop) const {
  for (size_t s = 0; s < width_; ++s) {
    if (code_->cursors()[s].accumulates && steps_[loop][s] == 0) return true;
  }
  return false;
}

bool Loops::can_split(size_t loop, int64_t reach) const {
  const BodyCode::Cursor& written = code_->cursors().back();
  if (!written.scatters || steps_[loop][width_ - 1] != 0) return true;
  // Each thread gets a target of its own, if that is small beside the work.
  return written.accumulates && is_accumulator(written.dtype) &&
         4 * reach <= c10::multiply_integers(extents_.begin(), extents_.begin() + rank_);
}

int64_t Loops::span(size_t cursor) const {
  int64_t last = 0;
  for (size_t loop = 0; loop < rank_; ++loop) last += (extents_[loop] - 1) * steps_[loop][cursor];
  return last / code_->cursors()[cursor].unit + 1;
}

void Loops::run_on_threads(const Pointers& cursors, int threads, int64_t reach) const {
  // Split the loop that divides most evenly, and the outermost of those. Splitting a reduced loop
  // costs each thread accumulators of its own, and splitting columns shortens the vector loop.
  const bool scatters = code_->cursors().back().scatters;
  const int64_t columns_per_piece = scatters ? 32 : 64;
  const auto span = [&](size_t cursor) { return scatters ? reach : this->span(cursor); };
  const auto pieces = [&](size_t loop) -> int64_t {
    if (!can_split(loop, reach)) return 1;
    return loop == 0 ? extents_[0] / columns_per_piece : extents_[loop];
  };
  const auto merit = [&](size_t loop) {
    return std::pair(std::min<int64_t>(pieces(loop), 8L * threads), !reduces(loop));
  };
  size_t split = rank_ - 1;
  for (size_t loop = split; loop-- > 0;) {
    if (merit(loop) > merit(split)) split = loop;
  }
  const int64_t count = std::clamp<int64_t>(pieces(split), 1, threads);
  const int64_t grain = split == 0 ? columns_per_piece : 1;

  struct Partial {
    int64_t task;
    size_t cursor;
    c10::DataPtr memory;
  };
  std::vector<Partial> partials;
  for (size_t s = 0; s < width_; ++s) {
    const BodyCode::Cursor& cursor = code_->cursors()[s];
    for (int64_t task = 1; task < count && cursor.accumulates && steps_[split][s] == 0; ++task) {
      partials.push_back({task, s, pool().allocate(span(s) * cursor.unit)});
      kernel::reset(*cursor.accumulates, cursor.dtype, partials.back().memory.get(), span(s));
    }
  }
  parallel_for(count, [&](int64_t task) {
    const auto start = [&](int64_t k) {
      return k == count ? extents_[split] : pieces(split) * k / count * grain;
    };
    Extents extents = extents_;
    extents[split] = start(task + 1) - start(task);
    Pointers at = cursors;
    for (size_t s = 0; s < width_; ++s) at[s] += steps_[split][s] * start(task);
    for (const Partial& partial : partials) {
      if (partial.task == task) at[partial.cursor] = static_cast<char*>(partial.memory.get());
    }
    run(at, extents);
  });
  for (const Partial& partial : partials) {
    const BodyCode::Cursor& cursor = code_->cursors()[partial.cursor];
    if (cursor.accumulates) {
      kernel::combine(*cursor.accumulates, cursor.dtype, cursors[partial.cursor],
                      partial.memory.get(), span(partial.cursor));
    }
  }
}

}  // namespace pliant::cpu
