#include "driver/driver.h"

#include "aten/operators.h"
#include "transaction/communicator.h"

namespace pliant::driver {
namespace {

using Effort = Cache::Effort;
using Outcome = Captured::Outcome;
using Verdict = Search::Verdict;

constexpr int64_t kCallsWorthACapture = 64;
constexpr int kMaxWarmUps = 8;  // any more count as failures
// Each level of a recursion would otherwise capture all the levels under it, to fail as they do.
constexpr ptrdiff_t kMaxNestedFallbacks = 4;
constexpr size_t kMaxKinds = 256;
// The captures in a row that may leave no entry before there is a pause.
constexpr size_t kGrace = 8;
constexpr size_t kGraceBehindBranch = 3;  // most such programs reach the cause on every path

thread_local std::vector<const Driver*> running_eagerly;

class Stopwatch {
 public:
  explicit Stopwatch(kernel::SharedCosts costs) : costs_(std::move(costs)) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  // It sets the total, since kernels compiled meanwhile have added their own share.
  ~Stopwatch() { costs_->seconds = before_ + seconds(); }

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  kernel::SharedCosts costs_;
  double before_ = costs_->seconds;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

void Driver::reset() {
  const Cache dropped = std::exchange(cache_, {});
  warm_ups_ = 0;
  failures_.clear();
  short_lived_ = {};
}

const std::string* Driver::unrecorded_fallback() const {
  for (const auto& [kind, failures] : failures_) {
    if (!failures.eager_raised) return &failures.last.reason;
  }
  return nullptr;
}

void Driver::call(FrontendCall& call) {
  transaction::communicator->enter_call(options_.bucket_bytes);
  const auto leave = c10::make_scope_exit(
      [&] { call.tally.note_collectives(transaction::communicator->leave_call()); });
  const transaction::JournalScope journal;
  if (call.stance == Stance::ForceEager) {
    warn("the stance is force_eager");
    return run_eagerly(call);
  }
  const aten::Mode mode = aten::Mode::current();
  const Search search = cache_.search(
      call, mode, options_.fullgraph ? Effort::Pruned : Effort::Bounded, options_.home);
  search.verdict == Verdict::Missed ? call_slowly(call, mode) : conclude(call, search);
}

void Driver::conclude(FrontendCall& call, const Search& search) {
  if (search.verdict == Verdict::Served) {
    if (ledger_.ran_last != search.entry && (!options_.is_part || search.entry->does_work()))
      ledger_.ran_last = search.entry;
  } else if (search.verdict == Verdict::Refused) {
    const bool has_started = search.entry->has_started;
    fall_back(call, {.reason = search.entry->refusal,
                     .compiles_submodules = has_started,
                     .has_started = has_started});
  } else {
    const bool raises = search.verdict == Verdict::Raises;
    fall_back(call, {.reason = search.why, .may_raise = raises, .compiles_submodules = !raises});
  }
}

void Driver::call_slowly(FrontendCall& call, const aten::Mode& mode) {
  if (const char* obstacle = call.capture_obstacle()) {
    warn(obstacle);
    return run_eagerly(call);
  }
  if (std::ranges::count(running_eagerly, this) >= kMaxNestedFallbacks)
    return run_eagerly(call, !options_.fullgraph);  // its caller will warn

  const bool is_banned = call.stance != Stance::Default;
  const bool ban_raises = call.stance == Stance::FailOnRecompile ||
                          (call.stance == Stance::NoCompiling && options_.fullgraph);
  const size_t kind = call.kind();
  // Once the user has been told why, these cost no second search.
  if (!call.is_inside_capture) {
    if (is_banned && !ban_raises && ledger_.has_announced_ban) return run_eagerly(call);
    if (!is_banned && is_full(call) && ledger_.has_announced_limit && !cache_.has_spent())
      return run_eagerly(call, true);
    if (!is_banned && skip_capture(call, kind)) return;
  }

  Captured captured;
  Search search;
  if (!call.with_capture_lock(
          [&] { search = search_or_capture(call, mode, !is_banned, captured); }))
    captured = {Outcome::WarmUp,
                located(options_.home, "another thread's capture is waiting for something")};
  if (search.verdict == Verdict::Served) failures_.erase(kind);
  if (search.verdict != Verdict::Missed) return conclude(call, search);
  if (captured.outcome != Outcome::Traced) return fall_back_from(call, kind, captured);
  if (!is_banned) {
    ledger_.announce_limit(options_, search.why);
    return run_eagerly(call, true);
  }
  const std::string reason =
      (search.why.empty() ? located(options_.home, "it has no trace yet") : search.why) +
      "; compiling is forbidden";
  if (ban_raises) ledger_.raise(options_, reason);
  if (!std::exchange(ledger_.has_announced_ban, true)) ledger_.warn(options_, {reason});
  run_eagerly(call);
}

/// Another thread may have captured this very call. And a first call may set up state lazily, for
/// real, so that its own guards fail: hence two tries.
Search Driver::search_or_capture(FrontendCall& call, const aten::Mode& mode, bool may_capture,
                                 Captured& captured) {
  call.is_inside_capture = false;  // an outer capture has lent its lock, and waits
  for (Cache::List made;; made.push_back(captured.entry)) {
    Search search = cache_.search(call, mode, Effort::Thorough, options_.home);
    drop_spent_entries(call, search.why);
    if (search.verdict != Verdict::Missed || is_full(call) || !may_capture) return search;
    if (made.size() == 2) {
      for (const EntryPtr& entry : made) {
        if (cache_.remove(entry)) call.on_entry_removed();
      }
      captured = {Outcome::Refused, search.why + ", though the trace was made from this very call"};
      return search;
    }
    captured = capture(call, mode, search.why);
    if (captured.outcome != Outcome::Traced) return search;
    if (call.run_as_captured(*captured.entry)) return {Verdict::Served, captured.entry};
  }
}

/// They leave room for others, so the limit on traces does not bound how often this happens.
void Driver::drop_spent_entries(FrontendCall& call, const std::string& why) {
  for (const EntryPtr& entry : cache_.take_spent()) {
    if (cache_.remove(entry)) call.on_entry_removed();
    if (entry->calls >= kCallsWorthACapture) {
      short_lived_ = {};
      continue;
    }
    short_lived_.backoff.fail(options_.trace_limit);
    if (!short_lived_.last.reason.empty()) continue;
    short_lived_.last = {.reason = why + "; its traces keep going out of date",
                         .compiles_submodules = true};
  }
}

Captured Driver::capture(FrontendCall& call, const aten::Mode& mode, const std::string& cause) {
  const Stopwatch stopwatch(ledger_.costs);
  const char* obstacle = mode.obstacle();
  Captured captured =
      obstacle != nullptr
          ? Captured{Outcome::Refused, located(options_.home, obstacle), call.unguarded_entry()}
          : call.capture();
  ledger_.counters.captures += captured.attempts;
  if (captured.entry) {
    captured.entry->mode = mode;
    captured.entry->cause = cause;
  }
  if (captured.outcome != Outcome::Traced) return captured;
  if (const std::optional<std::string> error = install(call, captured)) {
    captured.outcome = Outcome::Refused;
    captured.reason = located(options_.home, "its graph cannot be compiled: " + *error);
    captured.trace.reset();
    return captured;
  }
  call.on_compiled(*captured.entry, stopwatch.seconds());
  return captured;
}

std::optional<std::string> Driver::install(FrontendCall& call, Captured& captured) {
  CacheEntry& entry = *captured.entry;
  entry.refusal = captured.reason;
  entry.has_started = captured.has_started;
  entry.serial = ledger_.counters.captures;
  if (captured.trace) {
    // How torch spreads a DTensor's intermediates may change with its sizes, and counts as layout.
    const std::array texts = {std::exchange(captured.trace->canonical_text, {}),
                              std::exchange(captured.trace->sharded_text, {})};
    runtime::CompileOptions options{call.pass_options(), ledger_.costs};
    options.passes.zero_padding = options_.zero_padding;
    try {
      call.unlocked([&] {
        entry.executable.emplace(std::move(*captured.trace), options);
        entry.branches = runtime::Branches(entry.executable->forward());
      });
    } catch (const std::exception& error) {
      entry.executable.reset();
      return aten::summary_of(error);
    }
    if (entry.is_trace() && (!options_.is_part || entry.does_work())) ledger_.note_graph(texts);
  }
  cache_.add(captured.entry);
  call.on_entry_added();
  return std::nullopt;
}

void Driver::run_eagerly(FrontendCall& call, bool compiles_submodules) {
  call.tally.note_eager_run();
  transaction::communicator->begin_last_attempt();
  running_eagerly.push_back(this);
  const auto done = c10::make_scope_exit([] { running_eagerly.pop_back(); });
  call.run_eagerly(compiles_submodules);
}

void Driver::fall_back(FrontendCall& call, const Fallback& fallback) {
  if (!fallback.may_raise) ledger_.announce(options_, fallback);
  run_eagerly(call, fallback.compiles_submodules);
  if (fallback.may_raise) ledger_.announce(options_, fallback);
}

void Driver::fall_back_from(FrontendCall& call, size_t kind, Captured& captured) {
  if (captured.outcome == Outcome::WarmUp && ++warm_ups_ <= kMaxWarmUps) {
    ledger_.warn(options_, {captured.reason + "; only this call runs eagerly"});
    return run_eagerly(call);
  }
  const bool may_raise = captured.outcome != Outcome::Refused;
  const Fallback fallback{captured.reason, may_raise, !may_raise && captured.has_started,
                          captured.has_started};
  if (options_.fullgraph) return fall_back(call, fallback);

  // An entry could not tell the calls that take the other side, and would refuse them too.
  const bool is_behind_branch = captured.trace && captured.trace->omits_branches;
  if (is_behind_branch) captured.entry.reset();
  const auto count_failure = [&](bool eager_raised) {
    Failures& failures =
        failures_[failures_.size() < kMaxKinds || failures_.contains(kind) ? kind : 0];
    failures.backoff.fail(is_behind_branch && !eager_raised ? kGraceBehindBranch : kGrace);
    failures.last = fallback;
    failures.eager_raised = eager_raised;
  };

  try {
    if (may_raise) run_eagerly(call);
  } catch (const std::exception&) {
    count_failure(true);
    throw;
  }
  if (!captured.entry || install(call, captured)) count_failure(false);
  ledger_.announce(options_, fallback);
  if (!may_raise) run_eagerly(call, fallback.compiles_submodules);
}

bool Driver::skip_capture(FrontendCall& call, size_t kind) {
  if (short_lived_.backoff.skips()) {
    fall_back(call, Fallback(short_lived_.last));
    return true;
  }
  auto found = failures_.find(kind);
  if (found == failures_.end()) found = failures_.find(0);  // the kinds that there was no room for
  if (found == failures_.end() || !found->second.backoff.skips()) return false;
  // These are copies, since the call may change anything.
  const auto [key, failures] = *found;
  if (failures.eager_raised) {
    run_eagerly(call);
    failures_.erase(key);
    warn("the calls before this one kept raising; only this call runs eagerly");
  } else {
    fall_back(call, failures.last);
  }
  return true;
}

}  // namespace pliant::driver
