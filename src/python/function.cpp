#include "python/function.h"

#include "python/jagged.h"
#include "python/lock.h"
#include "python/parts.h"
#include "runtime/exchange.h"
#include "runtime/pool.h"
#include "runtime/transaction.h"

namespace pliant::python {
namespace {

using Outcome = Captured::Outcome;

constexpr size_t kMaxWarnings = 64;
// Layers of one class may each need a trace, if each reads its own entry of a cache.
constexpr size_t kPartTraceLimit = 256;
constexpr int kDebug = 10;      // logging's level
constexpr int kMaxWarmUps = 8;  // any more are reported as fallbacks

std::unordered_set<Function*>& all_functions() {
  static auto* const functions = new std::unordered_set<Function*>;  // guarded by the GIL
  return *functions;
}

class Stopwatch {
 public:
  explicit Stopwatch(runtime::CompileClock clock)
      : clock_(std::move(clock)), before_(clock_->seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  // It sets the total, since kernels compiled meanwhile have added their own share.
  ~Stopwatch() {
    clock_->seconds =
        before_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  runtime::CompileClock clock_;
  double before_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

[[noreturn]] void throw_capture_error(const std::string& name, const std::string& reason) {
  PyErr_SetString(Function::hooks.capture_error.ptr(),
                  ("cannot capture " + name + ": " + reason).c_str());
  throw py::error_already_set();
}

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
  const std::vector<EntryPtr> dropped = std::exchange(entries_, {});
  const std::vector<Part> dropped_parts = std::exchange(parts_, {});
  ran_last_.reset();
  history_ = {};
  graphs_.clear();
  announced_.clear();
  has_announced_limit_ = has_announced_ban_ = false;
  counters_ = {};
  warm_ups_ = 0;
  clock_->seconds = 0;
  clock_->cache_hits = 0;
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
                  "compiles"_a = counters_.compiles, "eager_calls"_a = counters_.eager_calls,
                  "kernels"_a = plan != nullptr ? plan->kernels() : 0,
                  "library_calls"_a = plan != nullptr ? plan->library_calls() : 0,
                  "collectives"_a = counters_.collectives,
                  "cache_hits"_a = clock_->cache_hits.load(),
                  "compile_seconds"_a = clock_->seconds.load());
}

Function::Verdict Function::try_entries(const Invocation& call, const runtime::Mode& mode,
                                        object& result, std::string* why) {
  std::optional<std::string> out_of_range;
  std::pair<int, int> furthest(-1, 0);  // the trace that comes closest gives the reason
  // By position, and holding each entry: another thread may change the list while a plan runs.
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (CaptureLock::is_observing()) return Verdict::Missed;
    const EntryPtr entry = entries_[i];
    std::string reason;
    const auto mismatch =
        entry->run(call, mode, hooks.read_marks, result, why != nullptr ? &reason : nullptr);
    if (!mismatch && !entry->refusal.empty()) {
      announce(entry->refusal, entry->has_started);
      return entry->has_started ? Verdict::InParts : Verdict::Eager;
    }
    if (!mismatch) {
      if (owner_.ran_last_ != entry) owner_.ran_last_ = entry;
      return Verdict::Served;
    }
    const std::pair progress(static_cast<int>(mismatch->stage), mismatch->guard);
    if (why != nullptr && progress > furthest) {
      furthest = progress;
      *why = std::move(reason);
    }
    if (mismatch->is_spent && why != nullptr) i -= std::erase(entries_, entry);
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
  const runtime::exchange::Call exchange(options_.bucket_bytes);
  const runtime::JournalScope journal;
  const auto count = c10::make_scope_exit([&] { counters_.collectives = exchange.transfers(); });
  const runtime::Mode mode = runtime::Mode::current();
  object result;
  const Verdict verdict = try_entries(call, mode, result, nullptr);
  if (verdict == Verdict::Served) return result;
  return verdict == Verdict::Missed ? call_slowly(call, mode)
                                    : run_eagerly(call, verdict == Verdict::InParts);
}

object Function::call_slowly(const Invocation& call, const runtime::Mode& mode) {
  // Python that a capture runs for real, such as an import, or a debugger's prompt.
  if (!CaptureLock::can_take()) return run_eagerly(call);
  const auto is_full = [&] { return entries_.size() >= options_.trace_limit; };
  if (is_full() && owner_.has_announced_limit_ && !CaptureLock::is_observing())
    return run_eagerly(call, true);
  const object ban = hooks.compiling_ban();
  object result;
  Captured captured;
  std::string why;
  Verdict verdict = Verdict::Missed;
  {
    const CaptureLock lock;
    // Another thread may have captured this very call. And a first call may set up state lazily,
    // for real, so that its own guards fail: hence two tries.
    for (int tries = 0;; ++tries) {
      why.clear();
      verdict = try_entries(call, mode, result, &why);
      if (verdict != Verdict::Missed || is_full() || !ban.is_none()) break;
      if (tries == 2) {
        captured = {Outcome::Refused, why + ", though the trace was made from this very call"};
        break;
      }
      captured = capture(call, why);
      if (captured.outcome != Outcome::Traced) break;
    }
  }
  if (verdict == Verdict::Served) return result;
  if (verdict != Verdict::Missed) return run_eagerly(call, verdict == Verdict::InParts);
  if (captured.outcome != Outcome::Traced) return fall_back(call, captured);
  if (ban.is_none()) {
    announce_once(owner_.has_announced_limit_,
                  c10::str(why, "; the recompile_limit of ", options_.trace_limit, " is reached"));
    return run_eagerly(call, true);
  }
  const std::string reason =
      (why.empty() ? options_.home + ": it has no trace yet" : why) + "; compiling is forbidden";
  if (ban.cast<bool>()) throw_capture_error(options_.name, reason);
  announce_once(owner_.has_announced_ban_, reason);
  return run_eagerly(call);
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
  Entry& entry = *captured.entry;
  entry.refusal = captured.reason;
  entry.has_started = captured.has_started;
  if (captured.trace) {
    // How torch spreads a DTensor's intermediates may change with its sizes, and counts as layout.
    std::vector<size_t> digests = {std::hash<std::string>()(captured.trace->canonical_text)};
    if (!captured.trace->global_text.empty())
      digests.push_back(std::hash<std::string>()(captured.trace->global_text));
    {
      const py::gil_scoped_release release;
      entry.executable.emplace(
          std::move(*captured.trace),
          runtime::CompileOptions{debug_options.verify, debug_options.reference, owner_.clock_});
    }
    if (entry.refusal.empty()) {
      const auto is_known = [&](size_t digest) { return owner_.graphs_.contains(digest); };
      if (std::ranges::none_of(digests, is_known)) ++owner_.counters_.compiles;
      owner_.graphs_.insert(digests.begin(), digests.end());
    }
  }
  entries_.insert(entry.refusal.empty() ? entries_.begin() : entries_.end(), captured.entry);
}

object Function::run_eagerly(const Invocation& call, bool in_parts) {
  ++counters_.eager_calls;
  runtime::exchange::commit();
  const LayerInFallback layer(call, options_.argument_names);
  const PartsInFallback parts(in_parts ? &owner_ : nullptr,
                              &owner_ == this ? call.function : call.arguments[0]);
  return steal(PyObject_Vectorcall(call.function, call.arguments, call.positional, call.keywords));
}

object Function::fall_back(const Invocation& call, Captured& captured) {
  if (captured.outcome == Outcome::WarmUp && ++warm_ups_ <= kMaxWarmUps) {
    hooks.logger.attr("info")("runs %s eagerly this once: %s", options_.name, captured.reason);
    return run_eagerly(call);
  }
  // If something raised, eager may raise too, and then its error is the one to show.
  const object result = captured.outcome != Outcome::Refused ? run_eagerly(call) : object();
  if (captured.entry && !options_.fullgraph) install(captured);
  announce(captured.reason, captured.has_started);
  return result ? result : run_eagerly(call, captured.entry && captured.has_started);
}

void Function::announce(const std::string& reason, bool has_started) {
  if (options_.fullgraph) throw_capture_error(options_.name, reason);
  // A part meets its owner's causes again, and may name the values otherwise.
  const bool is_part = &owner_ != this;
  const std::string_view place = std::string_view(reason).substr(0, reason.find(": ") + 2);
  const auto is_same = [&](const std::string& earlier) {
    return is_part ? earlier.starts_with(place) : earlier == reason;
  };
  std::vector<std::string>& announced = owner_.announced_;
  if ((is_part && !has_started) || announced.size() >= kMaxWarnings ||
      std::ranges::any_of(announced, is_same))
    return;
  announced.push_back(reason);
  hooks.warn(options_.name, reason);
}

void Function::announce_once(bool& done, const std::string& reason) {
  if (done) return;
  announce(reason, true);
  done = true;
}

}  // namespace pliant::python
