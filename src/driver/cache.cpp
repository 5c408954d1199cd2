#include "driver/cache.h"

#include <ctime>

namespace pliant::driver {
namespace {

using Verdict = Search::Verdict;

// A bounded search gives up once this many plans have run in vain, unless they were quick.
constexpr int kMostWastedRuns = 3;
constexpr std::chrono::milliseconds kLongRun(1);

/// Unlike the time of day, it does not depend on what else the machine is doing.
std::chrono::nanoseconds thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

bool is_trace(const EntryPtr& entry) { return entry->is_trace(); }

/// Those that may still serve. The trace with the most branches is first, since it finds out the
/// most if it fails: one run of the longest loop tells how many steps the call takes.
Cache::List narrow(std::span<const EntryPtr> entries, const runtime::Findings& findings) {
  Cache::List left;
  std::ranges::copy_if(entries, std::back_inserter(left), [&](const EntryPtr& entry) {
    return !entry->branches.are_ruled_out_by(findings);
  });
  std::ranges::stable_sort(left, std::greater(),
                           [](const EntryPtr& entry) { return entry->branches.size(); });
  return left;
}

std::optional<Mismatch> wrong_mode(const CacheEntry& entry, const aten::Mode& mode,
                                   const Lookup& lookup, const std::string& home) {
  if (!lookup.explains) return Mismatch{Mismatch::Phase::Mode};
  return Mismatch{.phase = Mismatch::Phase::Mode,
                  .why = located(home, "the mode should be (" + entry.mode.to_string() +
                                           "), and is (" + mode.to_string() + ")")};
}

/// The plans that have run in vain in one call.
class Waste {
 public:
  /// Counts another. Returns whether eager is likely to be quicker than the traces that are left.
  bool add(std::span<const EntryPtr> left) {
    ++runs_;
    if (runs_ < kMostWastedRuns - 1 || std::ranges::count_if(left, is_trace) < 2) return false;
    const std::chrono::nanoseconds before = std::exchange(last_, thread_time());
    return runs_ >= kMostWastedRuns && last_ - before > kLongRun;
  }

  [[nodiscard]] bool any() const { return runs_ > 0; }

 private:
  int runs_ = 0;
  std::chrono::nanoseconds last_{};
};

}  // namespace

Search Cache::search(FrontendCall& call, const aten::Mode& mode, Effort effort,
                     const std::string& home) {
  if (call.is_inside_capture) return {};
  const std::shared_ptr<const List> all = list_;
  std::span<const EntryPtr> left = *all;
  List narrowed;
  Lookup lookup{.explains = effort == Effort::Thorough};
  Waste waste;
  Search search;
  std::optional<std::string> out_of_range;
  std::pair<int, int> furthest(-1, 0);  // the trace that comes closest gives the reason
  while (!left.empty()) {
    const EntryPtr& entry = left.front();
    left = left.subspan(1);
    std::optional<Mismatch> mismatch =
        entry->mode == mode ? call.run(*entry, lookup) : wrong_mode(*entry, mode, lookup, home);
    if (!mismatch) {
      ++entry->calls;
      if (waste.any() && is_trace(entry) && all == list_) add(entry);
      search.verdict = is_trace(entry) ? Verdict::Served : Verdict::Refused;
      search.entry = entry;
      return search;
    }
    const std::optional<runtime::Miss>& miss = mismatch->miss;
    if (miss && miss->is_error()) return {.verdict = Verdict::Raises, .why = mismatch->why};
    if (miss && miss->fails(ir::Check::Kind::Range)) out_of_range = miss->check->text;

    if (effort == Effort::Thorough) {
      const std::pair progress(static_cast<int>(mismatch->phase), mismatch->guard);
      if (progress > std::exchange(furthest, std::max(furthest, progress)))
        search.why = std::move(mismatch->why);
      if (mismatch->is_spent || entry->is_spent()) spent_.push_back(entry);
    } else if (mismatch->has_worked) {
      left = narrowed = narrow(left, *lookup.findings);
      if (waste.add(left) && effort == Effort::Bounded) {
        return {.verdict = Verdict::Costly,
                .why = located(home,
                               "it branches on data in so many ways that finding the "
                               "trace for a call takes longer than eager does")};
      }
    }
  }
  TORCH_CHECK_VALUE(!out_of_range,
                    "a size is outside the range that it was marked with: ", *out_of_range);
  return search;
}

/// One that is there already moves.
void Cache::add(const EntryPtr& entry) {
  List list = *list_;
  std::erase(list, entry);
  list.insert(is_trace(entry) ? list.begin() : list.end(), entry);
  list_ = std::make_shared<const List>(std::move(list));
}

bool Cache::remove(const EntryPtr& entry) {
  List list = *list_;
  if (std::erase(list, entry) == 0) return false;
  list_ = std::make_shared<const List>(std::move(list));
  return true;
}

Cache::List Cache::in_order_of_capture() const {
  List list = *list_;
  std::ranges::sort(list, {}, [](const EntryPtr& entry) { return entry->serial; });
  return list;
}

}  // namespace pliant::driver
