#include "driver/cache.h"

#include <ctime>

#include "python/cpython/lock.h"

namespace pliant::python {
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

bool is_trace(const EntryPtr& entry) { return entry->refusal.empty(); }

/// Those that may still serve. The trace with the most branches is first, since it finds out the
/// most if it fails: one run of the longest loop tells how many steps the call takes.
Entries::List narrow(std::span<const EntryPtr> entries, const runtime::Findings& findings) {
  Entries::List left;
  std::ranges::copy_if(entries, std::back_inserter(left), [&](const EntryPtr& entry) {
    return !entry->branches.are_ruled_out_by(findings);
  });
  std::ranges::stable_sort(left, std::greater(),
                           [](const EntryPtr& entry) { return entry->branches.size(); });
  return left;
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

Search Entries::search(const Invocation& call, const aten::Mode& mode, handle read_marks,
                       Effort effort) {
  const std::shared_ptr<const List> all = list_;
  std::span<const EntryPtr> left = *all;
  List narrowed;
  std::optional<runtime::Findings> findings;
  Waste waste;
  Search search;
  std::optional<std::string> out_of_range;
  std::pair<int, int> furthest(-1, 0);  // the trace that comes closest gives the reason
  while (!left.empty()) {
    if (CaptureLock::is_observing()) return {};
    const EntryPtr& entry = left.front();
    left = left.subspan(1);
    std::optional<CacheEntry::Mismatch> mismatch =
        entry->run(call, mode, read_marks, effort == Effort::Thorough, search.result, findings);
    if (!mismatch) {
      ++entry->calls;
      if (waste.any() && is_trace(entry) && all == list_) add(entry);
      search.verdict = is_trace(entry) ? Verdict::Served : Verdict::Refused;
      search.entry = entry;
      return search;
    }
    const std::optional<runtime::Miss>& miss = mismatch->miss;
    if (miss && miss->is_error()) return {.verdict = Verdict::Raises, .why = mismatch->why};
    if (miss && miss->check != nullptr && miss->check->kind == ir::Check::Kind::Range)
      out_of_range = miss->check->text;

    if (effort == Effort::Thorough) {
      const std::pair progress(static_cast<int>(mismatch->phase), mismatch->guard);
      if (progress > std::exchange(furthest, std::max(furthest, progress)))
        search.why = std::move(mismatch->why);
      if (mismatch->is_spent) spent_.push_back(entry);
    } else if (mismatch->has_worked) {
      const std::string_view home = entry->home;  // `all` keeps it
      left = narrowed = narrow(left, *findings);
      if (waste.add(left) && effort == Effort::Bounded) {
        return {.verdict = Verdict::Costly,
                .why = c10::str(home, ": it branches on data in so many ways that finding the ",
                                "trace for a call takes longer than eager does")};
      }
    }
  }
  if (out_of_range)
    throw py::value_error("a size is outside the range that it was marked with: " + *out_of_range);
  return search;
}

Entries::List Entries::take_spent() {
  List spent = std::exchange(spent_, {});
  for (const EntryPtr& entry : spent) remove(entry);
  return spent;
}

/// One that is there already moves.
void Entries::add(const EntryPtr& entry) {
  List list = *list_;
  std::erase(list, entry);
  list.insert(is_trace(entry) ? list.begin() : list.end(), entry);
  list_ = std::make_shared<const List>(std::move(list));
}

void Entries::remove(const EntryPtr& entry) {
  List list = *list_;
  std::erase(list, entry);
  list_ = std::make_shared<const List>(std::move(list));
}

Entries::List Entries::in_order_of_capture() const {
  List list = *list_;
  std::ranges::sort(list, {}, [](const EntryPtr& entry) { return entry->serial; });
  return list;
}

}  // namespace pliant::python
