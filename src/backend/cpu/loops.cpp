#include "backend/cpu/loops.h"

#include "backend/cpu/pool.h"

namespace pliant::runtime {
namespace {

using kernel::Step;
using Code = kernel::Instruction::Code;

// Past this many, one variant that takes any steps serves the rest.
constexpr ptrdiff_t kMaxVariants = 8;
// A smaller nest keeps an innermost loop of one element, rather than compile for another loop.
constexpr int64_t kLargeNest = 4096;
// Rows this short, such as points or boxes, would leave most lanes of a vector idle. A reduction
// pays more for each row: to add up its lanes, or to wait for the store of the row before.
constexpr int64_t kNarrowRow = 3;
constexpr int64_t kNarrowReducedRow = 7;
constexpr int64_t kNarrowReducedColumns = 15;
constexpr int64_t kFewestTurnedRows = 32;
// So many are taken at a time, to be still in cache for their next column.
constexpr int64_t kTurnedRows = 512;

}  // namespace

StageCode::StageCode(kernel::Body body, CompileClock clock)
    : body_(std::move(body)), cost_(kernel::cost(body_)), clock_(std::move(clock)) {
  for (const kernel::Instruction& step : body_) {
    if (!step.has_stream()) continue;
    streams_.push_back({step.dtype, step.code == Code::Index ? 1 : bytes(step.dtype),
                        step.code == Code::Accumulate ? std::optional(step.op) : std::nullopt,
                        step.writes() && step.index() >= 0});
  }
}

kernel::Function StageCode::select(const int64_t* steps) const {
  kernel::Variant variant;
  for (size_t s = 0; s < streams_.size(); ++s) {
    variant.set(s, steps[s] == streams_[s].unit ? Step::Unit
                                                : (steps[s] == 0 ? Step::Still : Step::Strided));
  }
  const kernel::Function function = find(variant);
  return function != nullptr ? function : compile(variant);
}

kernel::Function StageCode::find(kernel::Variant variant) const {
  for (const Entry* entry = newest_.load(std::memory_order_acquire); entry != nullptr;
       entry = entry->older) {
    if (entry->variant == variant) return entry->code->function;
  }
  return nullptr;
}

kernel::Function StageCode::compile(kernel::Variant variant) const {
  const std::lock_guard lock(mutex_);
  if (std::ranges::distance(entries_) >= kMaxVariants) {
    for (size_t s = 0; s < streams_.size(); ++s) {
      if (!streams_[s].accumulates || variant[s] != Step::Still) variant.set(s, Step::Strided);
    }
  }
  if (const kernel::Function function = find(variant)) return function;
  const Entry& entry = entries_.emplace_front(
      Entry{variant, jit::compile(body_, variant, clock_.get()), newest_.load()});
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
Nest::Nest(const StageCode& code, const int64_t* scalars, int64_t elements)
    : code_(&code),
      scalars_(scalars),
      width_(code.streams().size()),
      large_(elements >= kLargeNest) {}

void Nest::push(int64_t extent) {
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

void Nest::seal() {
  for (; rank_ < 2; ++rank_) {
    extents_[rank_] = 1;
    std::fill_n(steps_[rank_].begin(), width_, 0);
  }
  // A scatter keeps its order, by which the last write wins.
  turned_ = large_ && extents_[1] >= kFewestTurnedRows && !code_->streams().back().scatters &&
            extents_[0] <= (reduces(1) ? kNarrowReducedColumns
                                       : (reduces(0) ? kNarrowReducedRow : kNarrowRow));
  const size_t along = turned_ ? 1 : 0;
  function_ = extents_[along] == 1 ? code_->any() : code_->select(steps_[along].data());
}

void Nest::run(const Pointers& streams, int64_t rows, int64_t of) const {
  if (rows == of) {
    run(streams, extents_);
    return;
  }
  Extents extents = extents_;
  extents[outermost_] = extents[outermost_] / of * rows;
  run(streams, extents);
}

void Nest::run(const Pointers& streams, const Extents& extents) const {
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
  tile(streams);
  if (rank_ == 2) return;
  Pointers at = streams;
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

bool Nest::reduces(size_t loop) const {
  for (size_t s = 0; s < width_; ++s) {
    if (code_->streams()[s].accumulates && steps_[loop][s] == 0) return true;
  }
  return false;
}

bool Nest::can_split(size_t loop, int64_t reach) const {
  const StageCode::Stream& written = code_->streams().back();
  if (!written.scatters || steps_[loop][width_ - 1] != 0) return true;
  // Each thread gets a target of its own, if that is small beside the work.
  return written.accumulates && is_accumulator(written.dtype) &&
         4 * reach <= c10::multiply_integers(extents_.begin(), extents_.begin() + rank_);
}

int64_t Nest::span(size_t stream) const {
  int64_t last = 0;
  for (size_t loop = 0; loop < rank_; ++loop) last += (extents_[loop] - 1) * steps_[loop][stream];
  return last / code_->streams()[stream].unit + 1;
}

void Nest::run_on_threads(const Pointers& streams, int threads, int64_t reach) const {
  // Split the loop that divides most evenly, and the outermost of those. Splitting a reduced loop
  // costs each thread accumulators of its own, and splitting columns shortens the vector loop.
  const bool scatters = code_->streams().back().scatters;
  const int64_t columns_per_piece = scatters ? 32 : 64;
  const auto span = [&](size_t stream) { return scatters ? reach : this->span(stream); };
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
    size_t stream;
    c10::DataPtr memory;
  };
  std::vector<Partial> partials;
  for (size_t s = 0; s < width_; ++s) {
    const StageCode::Stream& stream = code_->streams()[s];
    for (int64_t task = 1; task < count && stream.accumulates && steps_[split][s] == 0; ++task) {
      partials.push_back({task, s, pool().allocate(span(s) * stream.unit)});
      kernel::reset(*stream.accumulates, stream.dtype, partials.back().memory.get(), span(s));
    }
  }
  parallel_for(count, [&](int64_t task) {
    const auto start = [&](int64_t k) {
      return k == count ? extents_[split] : pieces(split) * k / count * grain;
    };
    Extents extents = extents_;
    extents[split] = start(task + 1) - start(task);
    Pointers at = streams;
    for (size_t s = 0; s < width_; ++s) at[s] += steps_[split][s] * start(task);
    for (const Partial& partial : partials) {
      if (partial.task == task) at[partial.stream] = static_cast<char*>(partial.memory.get());
    }
    run(at, extents);
  });
  for (const Partial& partial : partials) {
    const StageCode::Stream& stream = code_->streams()[partial.stream];
    if (stream.accumulates) {
      kernel::combine(*stream.accumulates, stream.dtype, streams[partial.stream],
                      partial.memory.get(), span(partial.stream));
    }
  }
}

}  // namespace pliant::runtime
