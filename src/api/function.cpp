// A compiled C++ function: the decision between its traces, a capture and eager.

#include "api/trace.h"
#include "capture/recorder.h"
#include "runtime/exchange.h"

namespace pliant::detail {

using Verdict = api::Trace::Verdict;

class Function::Traces {
 public:
  Traces(Body body, const Options& options) : body_(std::move(body)), options_(options) {
    TORCH_CHECK_VALUE(options.recompile_limit > 0, "pliant: recompile_limit must be at least 1");
  }

  Flat call(const Flat& arguments) {
    if (capture::Recorder::current() != nullptr) return body_(arguments);  // as part of its caller
    ++calls_;
    const runtime::exchange::Call exchange(0);
    Flat results;
    Verdict verdict = replay(arguments, results);
    if (verdict == Verdict::Served) return results;

    std::shared_ptr<const api::Trace> refused;
    if (verdict == Verdict::Missed) {
      const std::lock_guard lock(capturing_);
      verdict = replay(arguments, results);  // another thread may have captured this very call
      if (verdict == Verdict::Missed) refused = capture(arguments);
      if (verdict == Verdict::Missed && !refused) verdict = replay(arguments, results);
      if (verdict == Verdict::Served) return results;
      if (verdict == Verdict::Missed && !refused) announce(why_missed());
    }

    // If something threw, eager may throw too, and then its error is the one to show.
    if (refused && !refused->threw) announce(refused->refusal);
    ++eager_calls_;
    runtime::exchange::commit();
    results = body_(arguments);
    if (refused && refused->threw) announce(refused->refusal);
    if (refused && refused->is_lasting) add(refused);
    return results;
  }

  [[nodiscard]] Stats stats() const { return {calls_, captures_, compiles_, eager_calls_}; }

 private:
  using List = std::vector<std::shared_ptr<const api::Trace>>;

  [[nodiscard]] std::shared_ptr<const List> list() const {
    const std::lock_guard lock(mutex_);
    return list_;
  }

  void add(const std::shared_ptr<const api::Trace>& trace) {
    const std::lock_guard lock(mutex_);
    List traces = *list_;
    std::erase_if(traces, [](const auto& old) { return old->is_spent(); });
    traces.insert(trace->refusal.empty() ? traces.begin() : traces.end(), trace);
    list_ = std::make_shared<const List>(std::move(traces));
  }

  Verdict replay(const Flat& arguments, Flat& results) const {
    const std::shared_ptr<const List> traces = list();
    for (const auto& trace : *traces) {
      if (const Verdict verdict = trace->run(arguments, results); verdict != Verdict::Missed)
        return verdict;
    }
    return Verdict::Missed;
  }

  [[nodiscard]] bool is_full() const {
    const std::shared_ptr<const List> traces = list();
    const auto is_live = [](const auto& trace) { return !trace->is_spent(); };
    return std::cmp_greater_equal(std::ranges::count_if(*traces, is_live),
                                  options_.recompile_limit);
  }

  [[nodiscard]] std::string why_missed() const {
    return is_full()
               ? c10::str("the recompile_limit of ", options_.recompile_limit,
                          " is reached. `size` and `item` fix a number, and `sym_size` does not")
               : "its trace does not fit the very call that it was made from";
  }

  /// Returns the trace if it is a refusal.
  std::shared_ptr<const api::Trace> capture(const Flat& arguments) {
    if (is_full()) return nullptr;
    auto trace = std::make_shared<const api::Trace>(body_, arguments);
    captures_ += trace->attempts;
    if (!trace->refusal.empty()) return trace;
    if (graphs_.insert(std::hash<std::string>()(trace->graph)).second) ++compiles_;
    add(trace);
    return nullptr;
  }

  void announce(const std::string& reason) {
    if (options_.fullgraph) throw CaptureError("pliant cannot capture a function: " + reason);
    if (!has_warned_.exchange(true)) {
      TORCH_WARN("pliant runs a function eagerly: ", reason);
    }
  }

  Body body_;
  Options options_;
  mutable std::mutex mutex_;  // for the pointer to the list
  std::shared_ptr<const List> list_ = std::make_shared<const List>();
  std::recursive_mutex capturing_;
  std::unordered_set<size_t> graphs_;
  std::atomic<bool> has_warned_ = false;
  std::atomic<int64_t> calls_ = 0, captures_ = 0, compiles_ = 0, eager_calls_ = 0;
};

Function::Function(Body body, const Options& options)
    : traces_(std::make_shared<Traces>(std::move(body), options)) {}

Flat Function::operator()(const Flat& arguments) const { return traces_->call(arguments); }

Stats Function::stats() const { return traces_->stats(); }

}  // namespace pliant::detail
