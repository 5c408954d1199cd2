#include "python/function.h"

#include "python/cpython/lock.h"
#include "python/cpython/stance.h"
#include "transaction/communicator.h"
#include "transaction/transaction.h"

namespace pliant::python {
namespace {

using Effort = Entries::Effort;
using Outcome = Captured::Outcome;
using Verdict = Search::Verdict;

// Layers of one class may each need a trace, if each reads its own entry of a cache.
constexpr size_t kPartTraceLimit = 256;
constexpr int64_t kCallsWorthACapture = 64;
constexpr int kDebug = 10;  // logging's level

std::unordered_set<Function*>& all_functions() {
  static auto* const functions = new std::unordered_set<Function*>;  // guarded by the GIL
  return *functions;
}

class Stopwatch {
 public:
  explicit Stopwatch(kernel::SharedCosts clock)
      : clock_(std::move(clock)), before_(clock_->seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  // It sets the total, since kernels compiled meanwhile have added their own share.
  ~Stopwatch() {
    clock_->seconds =
        before_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  kernel::SharedCosts clock_;
  double before_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

Function::Function(Options options, Function* owner)
    : options_(std::move(options)), owner_(owner != nullptr ? *owner : *this) {
  if (owner == nullptr) all_functions().insert(this);
}
Function::~Function() { all_functions().erase(this); }

std::shared_ptr<Function> Function::part_for(handle module) {
  const handle type = as_object(type_of(module));
  for (const Part& part : parts_) {
    if (type.is(handle(referent_of(part.type)))) return part.function;
  }
  Options options{.dynamic = options_.dynamic, .trace_limit = kPartTraceLimit};
  std::tie(options.name, options.home, options.argument_names) =
      hooks.identify(module).cast<std::tuple<std::string, std::string, std::vector<std::string>>>();
  options.argument_names.insert(options.argument_names.begin(), "self");
  std::erase_if(parts_, [](const Part& part) { return part.type().is_none(); });
  return parts_
      .emplace_back(Part{py::weakref(type), std::make_shared<Function>(std::move(options), this)})
      .function;
}

void Function::reset() {
  const Entries dropped = std::exchange(entries_, {});
  const std::vector<Part> dropped_parts = std::exchange(parts_, {});
  ran_last_.reset();
  history_ = {};
  graphs_.clear();
  announced_.clear();
  has_announced_limit_ = has_announced_ban_ = false;
  counters_ = {};
  warm_ups_ = 0;
  failures_.clear();
  short_lived_ = {};
  clock_->seconds = 0;
  clock_->cache_hits = 0;
}

void Function::reset_all() {
  for (Function* function : std::vector(all_functions().begin(), all_functions().end())) {
    if (all_functions().contains(function)) function->reset();
  }
  for (const backend::Backend* backend : backend::Backend::all()) backend->release_memory();
}

py::dict Function::stats() const {
  const plan::Plan* plan = ran_last_ && ran_last_->executable
                               ? &ran_last_->executable->forward().executor.plan()
                               : nullptr;
  using py::literals::operator""_a;
  return py::dict("calls"_a = counters_.calls, "captures"_a = counters_.captures,
                  "compiles"_a = counters_.compiles, "eager_calls"_a = counters_.eager_calls,
                  "kernels"_a = plan != nullptr ? plan->kernels : 0,
                  "library_calls"_a = plan != nullptr ? plan->library_calls : 0,
                  "collectives"_a = counters_.collectives,
                  "cache_hits"_a = clock_->cache_hits.load(),
                  "compile_seconds"_a = clock_->seconds.load());
}

object Function::call(const Invocation& call) {
  ++counters_.calls;
  transaction::communicator->enter_call(options_.bucket_bytes);
  const auto leave = c10::make_scope_exit(
      [&] { counters_.collectives = transaction::communicator->leave_call(); });
  const transaction::JournalScope journal;
  if (current_stance() == Stance::ForceEager) {
    warn({options_.home + ": the stance is force_eager"});
    return run_eagerly(call);
  }
  const aten::Mode mode = aten::Mode::current();
  Search search = entries_.search(call, mode, hooks.read_marks,
                                  options_.fullgraph ? Effort::Pruned : Effort::Bounded);
  return search.verdict == Verdict::Missed ? call_slowly(call, mode) : conclude(call, search);
}

object Function::conclude(const Invocation& call, Search& search) {
  if (search.verdict == Verdict::Served) {
    if (owner_.ran_last_ != search.entry) owner_.ran_last_ = search.entry;
    return std::move(search.result);
  }
  if (search.verdict == Verdict::Refused) {
    const bool has_started = search.entry->has_started;
    return fall_back(
        call,
        {.reason = search.entry->refusal, .in_parts = has_started, .has_started = has_started});
  }
  const bool raises = search.verdict == Verdict::Raises;
  return fall_back(call, {.reason = search.why, .may_raise = raises, .in_parts = !raises});
}

object Function::call_slowly(const Invocation& call, const aten::Mode& mode) {
  if (!CaptureLock::can_take()) {
    warn({options_.home + ": it is called from a debugger, or by an import during a capture"});
    return run_eagerly(call);
  }
  if (keeps_falling_back()) return run_eagerly(call, !options_.fullgraph);  // its caller will warn

  const Stance stance = current_stance();
  const bool is_banned = stance != Stance::Default || !compiling_is_allowed;
  const bool ban_raises =
      stance == Stance::FailOnRecompile || (stance == Stance::Default && options_.fullgraph);
  const size_t kind = kind_of(call);
  // Once the user has been told why, these cost no second search.
  if (!CaptureLock::is_observing()) {
    if (is_banned && !ban_raises && owner_.has_announced_ban_) return run_eagerly(call);
    if (!is_banned && is_full() && owner_.has_announced_limit_) return run_eagerly(call, true);
    if (auto result = is_banned ? std::nullopt : skip_capture(call, kind)) return *result;
  }

  Captured captured;
  Search search = search_or_capture(call, mode, !is_banned, captured);
  if (search.verdict == Verdict::Served) failures_.erase(kind);
  if (search.verdict != Verdict::Missed) return conclude(call, search);
  if (captured.outcome != Outcome::Traced) return fall_back_from(call, kind, captured);
  if (!is_banned) {
    announce(
        {c10::str(search.why, "; the recompile_limit of ", options_.trace_limit, " is reached")});
    owner_.has_announced_limit_ = true;
    return run_eagerly(call, true);
  }
  const std::string reason =
      (search.why.empty() ? options_.home + ": it has no trace yet" : search.why) +
      "; compiling is forbidden";
  if (ban_raises) throw_capture_error(reason);
  if (!std::exchange(owner_.has_announced_ban_, true)) warn({reason});
  return run_eagerly(call);
}

/// Another thread may have captured this very call. And a first call may set up state lazily, for
/// real, so that its own guards fail: hence two tries.
Search Function::search_or_capture(const Invocation& call, const aten::Mode& mode, bool may_capture,
                                   Captured& captured) {
  const CaptureLock lock;
  if (!lock.is_held()) {
    captured = {Outcome::WarmUp,
                options_.home + ": another thread's capture is waiting for something"};
    return {};
  }
  for (Entries::List made;; made.push_back(captured.entry)) {
    Search search = entries_.search(call, mode, hooks.read_marks, Effort::Thorough);
    drop_spent_entries(search.why);
    if (search.verdict != Verdict::Missed || is_full() || !may_capture) return search;
    if (made.size() == 2) {
      for (const EntryPtr& entry : made) entries_.remove(entry);
      captured = {Outcome::Refused, search.why + ", though the trace was made from this very call"};
      return search;
    }
    captured = capture(call, search.why);
    if (captured.outcome != Outcome::Traced) return search;
    if (captured.values.empty()) continue;
    Values values;
    std::ranges::transform(captured.values, std::back_inserter(values), address);
    std::optional<runtime::Findings> findings;
    if (!captured.entry->run_on(values, call, hooks.read_marks, false, search.result, findings))
      return {Verdict::Served, captured.entry, std::move(search.result)};
  }
}

/// They leave room for others, so the limit on traces does not bound how often this happens.
void Function::drop_spent_entries(const std::string& why) {
  for (const EntryPtr& entry : entries_.take_spent()) {
    if (entry->calls >= kCallsWorthACapture) {
      short_lived_ = {};
      continue;
    }
    short_lived_.backoff.fail(options_.trace_limit);
    if (!short_lived_.last.reason.empty()) continue;
    short_lived_.last = {.reason = why + "; its traces keep going out of date", .in_parts = true};
  }
}

Captured Function::capture(const Invocation& call, const std::string& cause) {
  const double before = owner_.clock_->seconds;
  Captured captured;
  {
    const Stopwatch stopwatch(owner_.clock_);
    {
      const CaptureLock::Observing observing;
      captured = capture_call(call, {{options_.dynamic, hooks.read_marks, history_},
                                     options_.argument_names,
                                     options_.name,
                                     options_.home,
                                     hooks.mark_error});
    }
    owner_.counters_.captures += captured.attempts;
    if (captured.entry) captured.entry->cause = cause;
    if (captured.outcome != Outcome::Traced) return captured;
    try {
      install(captured);
    } catch (const std::exception& error) {
      captured.outcome = Outcome::Refused;
      captured.reason = options_.home + ": its graph cannot be compiled: " + error.what();
      captured.trace.reset();
      return captured;
    }
  }
  hooks.logger.attr("info")("captured %s in %.2f s%s", options_.name,
                            owner_.clock_->seconds - before,
                            cause.empty() ? "" : ", because " + cause);
  if (hooks.logger.attr("isEnabledFor")(kDebug).cast<bool>())
    hooks.logger.attr("debug")("%s", to_text(describe_trace(*captured.entry, options_.name)));
  return captured;
}

void Function::install(Captured& captured) {
  CacheEntry& entry = *captured.entry;
  entry.refusal = captured.reason;
  entry.has_started = captured.has_started;
  entry.serial = owner_.counters_.captures;
  if (captured.trace) {
    // How torch spreads a DTensor's intermediates may change with its sizes, and counts as layout.
    std::vector<size_t> digests = {std::hash<std::string>()(captured.trace->canonical_text)};
    if (!captured.trace->sharded_text.empty())
      digests.push_back(std::hash<std::string>()(captured.trace->sharded_text));
    {
      const py::gil_scoped_release release;
      entry.executable.emplace(std::move(*captured.trace),
                               runtime::CompileOptions{debug_options, owner_.clock_});
      entry.branches = runtime::Branches(entry.executable->forward());
    }
    entry.keeps_gil =
        entry.effects.removes_items() &&
        std::ranges::none_of(entry.executable->forward().graph.nodes, ir::communicates);
    if (entry.refusal.empty()) {
      const auto is_known = [&](size_t digest) { return owner_.graphs_.contains(digest); };
      if (std::ranges::none_of(digests, is_known)) ++owner_.counters_.compiles;
      owner_.graphs_.insert(digests.begin(), digests.end());
    }
  }
  entries_.add(captured.entry);
}

}  // namespace pliant::python
