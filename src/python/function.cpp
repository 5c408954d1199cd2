#include "python/function.h"

#include "python/attempt.h"
#include "python/cpython/lock.h"
#include "python/explain.h"
#include "python/hooks.h"
#include "python/stance.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

// Layers of one class may each need a trace, if each reads its own entry of a cache.
constexpr size_t kPartTraceLimit = 256;

std::unordered_set<Function*>& all_functions() {
  static auto* const functions = new std::unordered_set<Function*>;  // guarded by the GIL
  return *functions;
}

void warn(const std::string& name, const std::string& reason) { hooks.warn(name, reason); }

void raise(const std::string& name, const std::string& reason) {
  PyErr_SetString(hooks.capture_error.ptr(), ("cannot capture " + name + ": " + reason).c_str());
  throw py::error_already_set();
}

const CacheEntry& own(const driver::CacheEntry& entry) {
  return static_cast<const CacheEntry&>(entry);
}

/// A digest of a call's first few arguments: their classes, and the kind of each tensor.
size_t kind_of(const Invocation& call) {
  constexpr size_t kMostValues = 32;
  std::vector<PyObject*> values(call.arguments, call.arguments + call.count());
  driver::KindDigest digest;
  for (size_t i = 0; i < std::min(values.size(), kMostValues); ++i) {
    PyObject* const value = values[i];
    digest.add(reinterpret_cast<intptr_t>(Py_TYPE(value)));
    if (is_tensor(value)) {
      digest.add(THPVariable_Unpack(value));
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
      std::copy_n(PySequence_Fast_ITEMS(value), std::min<size_t>(Py_SIZE(value), kMostValues),
                  std::back_inserter(values));
    } else if (PyDict_Check(value)) {
      PyObject* item = nullptr;
      for (Py_ssize_t position = 0;
           values.size() < kMostValues && PyDict_Next(value, &position, nullptr, &item) != 0;)
        values.push_back(item);
    }
  }
  return digest.value();
}

}  // namespace

class Function::PythonCall final : public driver::FrontendCall {
 public:
  PythonCall(Function& function, const Invocation& invocation, driver::Tally& tally)
      : FrontendCall(tally), function_(function), invocation_(invocation) {
    stance = current_stance();
    if (stance == driver::Stance::Default && !compiling_is_allowed)
      stance = driver::Stance::NoCompiling;
    is_inside_capture = CaptureLock::is_observing();
  }

  object result;

  std::optional<driver::Mismatch> run(const driver::CacheEntry& entry,
                                      driver::Lookup& lookup) override {
    return own(entry).run(invocation_, lookup, result);
  }

  bool run_as_captured(const driver::CacheEntry& entry) override {
    if (findings_.values.empty()) return false;
    Values values;
    const WithoutOverrides plainly;
    std::ranges::transform(findings_.values, std::back_inserter(values), address);
    driver::Lookup lookup;
    return !own(entry).run_on(values, invocation_, lookup, result);
  }

  void run_eagerly(bool compiles_submodules) override {
    TensorKind::Scopes scopes;
    for (const TensorKind* kind : TensorKind::all)
      scopes.push_back(kind->enter_fallback(invocation_, function_.argument_names_));
    const auto& [callee, arguments, positional, keywords] = invocation_;
    const NativeRun native(compiles_submodules
                               ? NativeRun::Options{&function_.owner_, subject(), function_.splits_}
                               : NativeRun::Options());
    result = steal(PyObject_Vectorcall(callee, arguments, positional, keywords));
  }

  [[nodiscard]] const char* capture_obstacle() const override {
    return CaptureLock::can_take()
               ? nullptr
               : "it is called from a debugger, or by an import during a capture";
  }

  bool with_capture_lock(const std::function<void()>& action) override {
    const CaptureLock lock;
    if (lock.is_held()) action();
    return lock.is_held();
  }

  driver::Captured capture() override {
    std::optional<CaptureLock::Observing> observing(std::in_place);
    findings_ = Findings();
    driver::Captured captured =
        capture_call(invocation_,
                     {{function_.dynamic_, hooks.read_marks, function_.history_},
                      function_.argument_names_,
                      options().name,
                      options().home,
                      function_.is_piece_},
                     findings_);
    observing.reset();
    if (captured.outcome == driver::Captured::Outcome::Refused && !options().fullgraph)
      note_splits();
    return captured;
  }

  [[nodiscard]] std::shared_ptr<driver::CacheEntry> unguarded_entry() const override {
    return std::make_shared<CacheEntry>(options().home, invocation_);
  }

  void unlocked(const std::function<void()>& action) override {
    const py::gil_scoped_release release;
    action();
  }

  [[nodiscard]] passes::Options pass_options() const override { return Function::pass_options; }

  void on_compiled(const driver::CacheEntry& entry, double seconds) override {
    constexpr int kDebug = 10;  // logging's level
    function_.is_idle_ =
        function_.is_piece_ && function_.driver_.cache().size() == 1 && !entry.does_work();
    hooks.logger.attr("info")("captured %s in %.2f s%s", options().name, seconds,
                              entry.cause.empty() ? "" : ", because " + entry.cause);
    if (hooks.logger.attr("isEnabledFor")(kDebug).cast<bool>())
      hooks.logger.attr("debug")("%s", to_text(describe_trace(own(entry), options().name)));
  }

  [[nodiscard]] size_t kind() const override { return kind_of(invocation_); }

 private:
  [[nodiscard]] const driver::Options& options() const { return function_.driver_.options(); }

  /// The module that is called, or else the function.
  [[nodiscard]] handle subject() const {
    return options().is_part && !function_.is_piece_ ? invocation_.arguments[0]
                                                     : invocation_.function;
  }

  /// The first split of a function stays, since its pieces are split in turn.
  void note_splits() {
    for (const handle pair :
         hooks.split(findings_.failed_in, subject(), function_.owner_.split_code_)) {
      auto split = pair.cast<std::pair<object, object>>();
      if (std::ranges::none_of(function_.splits_,
                               [&](const auto& known) { return known.first.is(split.first); }))
        function_.splits_.push_back(std::move(split));
    }
  }

  Function& function_;
  const Invocation& invocation_;
  Findings findings_;
};

Function::Function(Options options, Function* owner)
    : argument_names_(std::move(options.argument_names)),
      dynamic_(options.dynamic),
      is_piece_(options.is_piece),
      owner_(owner != nullptr ? *owner : *this),
      ledger_({warn, raise}),
      driver_(std::move(options.driver), owner_.ledger_) {
  if (owner == nullptr) all_functions().insert(this);
}

Function::~Function() { all_functions().erase(this); }

object Function::call(const Invocation& invocation, bool is_owners) {
  driver::Tally tally((is_owners ? owner_ : *this).ledger_.counters);
  PythonCall call(*this, invocation, tally);
  driver_.call(call);
  if (tally.is_eager()) ++eager_returns;
  return std::move(call.result);
}

std::shared_ptr<Function> Function::function_for(handle part) {
  const bool is_piece = PyFunction_Check(part.ptr());
  const handle key = is_piece ? PyFunction_GET_CODE(part.ptr()) : as_object(type_of(part));
  for (const Part& known : parts_) {
    if (key.is(handle(referent_of(known.key)))) return known.function;
  }
  Options options{.driver = {.fullgraph = driver_.options().fullgraph,
                             .trace_limit = kPartTraceLimit,
                             .is_part = true},
                  .dynamic = dynamic_,
                  .is_piece = is_piece};
  std::tie(options.driver.name, options.driver.home, options.argument_names) =
      hooks.identify(part).cast<std::tuple<std::string, std::string, std::vector<std::string>>>();
  options.argument_names.insert(options.argument_names.begin(), "self");
  std::erase_if(parts_, [](const Part& known) { return known.key().is_none(); });
  parts_.push_back({py::weakref(key), std::make_shared<Function>(std::move(options), this)});
  return parts_.back().function;
}

void Function::reset() {
  const std::vector<Part> dropped = std::exchange(parts_, {});
  splits_.clear();
  split_code_.clear();
  history_ = {};
  ledger_.reset();
  driver_.reset();
}

void Function::reset_all() {
  for (Function* function : std::vector(all_functions().begin(), all_functions().end())) {
    if (all_functions().contains(function)) function->reset();
  }
  for (const backend::Backend* backend : backend::Backend::all()) backend->release_memory();
}

py::dict Function::stats() const {
  const driver::Counters& counters = ledger_.counters;
  const driver::EntryPtr& last = ledger_.ran_last;
  const plan::Plan* plan =
      last && last->executable ? &last->executable->forward().executor.plan() : nullptr;
  using py::literals::operator""_a;
  return py::dict("calls"_a = counters.calls, "captures"_a = counters.captures,
                  "compiles"_a = counters.compiles, "eager_calls"_a = counters.eager_calls,
                  "kernels"_a = plan != nullptr ? plan->kernels : 0,
                  "library_calls"_a = plan != nullptr ? plan->library_calls : 0,
                  "collectives"_a = counters.collectives,
                  "cache_hits"_a = ledger_.costs->cache_hits.load(),
                  "compile_seconds"_a = ledger_.costs->seconds.load());
}

explain::Report Function::report() const {
  const driver::Counters& counters = ledger_.counters;
  explain::Report report{
      driver_.options().name,
      c10::str(counters.calls, " calls, ", counters.captures, " captures, ", counters.compiles,
               " compiles, ", counters.eager_calls, " eager calls"),
      ledger_.warnings()};
  const auto add = [&](const driver::Driver& driver, const std::string& of) {
    int number = 0;
    for (const driver::EntryPtr& entry : driver.cache().in_order_of_capture()) {
      if (entry->is_trace())
        report.traces.push_back(describe_trace(own(*entry), c10::str("trace ", ++number, of)));
    }
  };
  add(driver_, "");
  for (const auto& [key, function] : parts_)
    add(function->driver_,
        (function->is_piece_ ? " of " : " of submodule ") + function->driver_.options().name);
  return report;
}

}  // namespace pliant::python
