#include "python/function.h"

#include "python/jagged.h"
#include "python/lock.h"

#include <pthread.h>

#include "python/observer.h"
#include "runtime/pool.h"

namespace pliant::python {
namespace {

using Outcome = Captured::Outcome;

constexpr size_t kMaxEntries = 64;
constexpr int kMaxWarmUps = 8;  // any more are reported as fallbacks

std::unordered_set<Function*>& all_functions() {
  static auto* const functions = new std::unordered_set<Function*>;  // guarded by the GIL
  return *functions;
}

class Stopwatch {
 public:
  explicit Stopwatch(runtime::CompileClock clock) : clock_(std::move(clock)), before_(*clock_) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  // It sets the total, since kernels compiled meanwhile have added their own share.
  ~Stopwatch() {
    *clock_ =
        before_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  runtime::CompileClock clock_;
  double before_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

Function::Function(Options options) : options_(std::move(options)) { all_functions().insert(this); }
Function::~Function() { all_functions().erase(this); }

void Function::reset() {
  const std::vector<EntryPtr> dropped = std::exchange(entries_, {});
  ran_last_.reset();
  history_.clear();
  graphs_.clear();
  reported_.clear();
  counters_ = {};
  warm_ups_ = 0;
  *clock_ = 0;
}

void Function::reset_all() {
  for (Function* function : std::vector(all_functions().begin(), all_functions().end())) {
    if (all_functions().contains(function)) function->reset();
  }
  runtime::empty_pool();
}

py::dict Function::stats() const {
  const runtime::Plan* plan =
      ran_last_ && ran_last_->executable ? &ran_last_->executable->forward() : nullptr;
  using py::literals::operator""_a;
  return py::dict("calls"_a = counters_.calls, "captures"_a = counters_.captures,
                  "compiles"_a = graphs_.size(), "eager_calls"_a = counters_.eager_calls,
                  "kernels"_a = plan != nullptr ? plan->kernels() : 0,
                  "library_calls"_a = plan != nullptr ? plan->library_calls() : 0,
                  "compile_seconds"_a = clock_->load());
}

Function::Verdict Function::try_entries(const Invocation& call, const runtime::Mode& mode,
                                        object& result, std::string* why) {
  std::optional<std::string> out_of_range;
  // By position, and holding each entry: another thread may change the list while a plan runs.
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (CaptureLock::is_observing()) return Verdict::Missed;
    const EntryPtr entry = entries_[i];
    const auto mismatch = entry->run(call, mode, hooks.read_marks, result, i == 0 ? why : nullptr);
    if (!mismatch && !entry->refusal.empty()) {
      report(entry->refusal);
      return Verdict::Eager;
    }
    if (!mismatch) {
      if (ran_last_ != entry) ran_last_ = entry;
      return Verdict::Served;
    }
    if (mismatch->is_spent && why != nullptr && std::erase(entries_, entry) > 0)
      return try_entries(call, mode, result, why->empty() ? why : nullptr);
    const std::optional<runtime::Miss>& miss = mismatch->miss;
    if (miss && miss->is_error()) return Verdict::Eager;
    if (miss && miss->check != nullptr && miss->check->kind == ir::Check::Kind::Range)
      out_of_range = to_string(miss->check->condition);
  }
  if (out_of_range)
    throw py::value_error("a size is outside the range that it was marked with: " + *out_of_range);
  return Verdict::Missed;
}

object Function::call(const Invocation& call) {
  ++counters_.calls;
  const runtime::Mode mode = runtime::Mode::current();
  object result;
  switch (try_entries(call, mode, result, nullptr)) {
    case Verdict::Served: return result;
    case Verdict::Eager: return run_eagerly(call);
    case Verdict::Missed: break;
  }
  return call_slowly(call, mode);
}

object Function::call_slowly(const Invocation& call, const runtime::Mode& mode) {
  // Python that a capture runs for real, such as an import, or a debugger's prompt.
  if (!CaptureLock::can_take()) return run_eagerly(call);
  object result;
  Captured captured;
  Verdict verdict = Verdict::Missed;
  {
    const CaptureLock lock;
    // Another thread may have captured this very call. And a first call may set up state lazily,
    // for real, so that its own guards fail: hence two tries.
    for (int tries = 0;; ++tries) {
      std::string why;
      verdict = try_entries(call, mode, result, &why);
      if (verdict != Verdict::Missed) break;
      if (tries == 2 || entries_.size() >= kMaxEntries) {
        captured = {Outcome::Refused, (tries == 2 ? "a fresh trace does not fit its own call: "
                                                  : "it has " + std::to_string(kMaxEntries) +
                                                        " traces already, and ") +
                                          why};
        break;
      }
      captured = capture(call, std::move(why));
      if (captured.outcome != Outcome::Traced) break;
    }
  }
  if (verdict == Verdict::Served) return result;
  return verdict == Verdict::Eager ? run_eagerly(call) : fall_back(call, captured);
}

Captured Function::capture(const Invocation& call, std::string cause) {
  const Stopwatch stopwatch(clock_);
  Captured captured;
  {
    const CaptureLock::Observing observing;
    captured = capture_call(call, {{options_.dynamic, hooks.read_marks, history_},
                                   options_.argument_names,
                                   options_.name,
                                   hooks.mark_error});
  }
  counters_.captures += captured.attempts;
  if (captured.entry) captured.entry->cause = std::move(cause);
  if (captured.outcome != Outcome::Traced) return captured;
  try {
    install(captured);
  } catch (const std::exception& error) {
    captured.outcome = Outcome::Refused;
    captured.reason = std::string("its graph cannot be compiled: ") + error.what();
    captured.trace.reset();
  }
  return captured;
}

void Function::install(Captured& captured) {
  Entry& entry = *captured.entry;
  entry.refusal = captured.reason;
  if (captured.trace) {
    const size_t digest = std::hash<std::string>()(captured.trace->canonical_text);
    {
      const py::gil_scoped_release release;
      entry.executable.emplace(
          std::move(*captured.trace),
          runtime::CompileOptions{debug_options.verify, debug_options.reference, clock_});
    }
    if (entry.refusal.empty()) graphs_.insert(digest);
  }
  entries_.insert(entry.refusal.empty() ? entries_.begin() : entries_.end(),
                  std::move(captured.entry));
}

object Function::run_eagerly(const Invocation& call) {
  ++counters_.eager_calls;
  const LayerInFallback layer(call, options_.argument_names);
  return steal(PyObject_Vectorcall(call.function, call.arguments, call.positional, call.keywords));
}

object Function::fall_back(const Invocation& call, Captured& captured) {
  if (captured.outcome == Outcome::WarmUp && ++warm_ups_ <= kMaxWarmUps) return run_eagerly(call);
  // If something raised, eager may raise too, and then its error is the one to show.
  const object result = captured.outcome != Outcome::Refused ? run_eagerly(call) : object();
  const std::string reason = captured.reason;
  if (captured.entry && !options_.fullgraph) install(captured);
  report(reason);
  return result ? result : run_eagerly(call);
}

void Function::report(const std::string& reason) {
  if (options_.fullgraph) {
    PyErr_SetString(hooks.capture_error.ptr(),
                    ("cannot capture " + options_.name + ": " + reason).c_str());
    throw py::error_already_set();
  }
  if (reported_.size() >= kMaxEntries || std::ranges::find(reported_, reason) != reported_.end())
    return;
  reported_.push_back(reason);
  hooks.warn(options_.name, reason);
}

}  // namespace pliant::python
