// The part of Function that runs a call eagerly, and says why. Each such call raises or warns.
#include "python/function.h"
#include "python/state/tensor_kind.h"
#include "python/submodules.h"
#include "transaction/communicator.h"

namespace pliant::python {
namespace {

using Outcome = Captured::Outcome;

constexpr size_t kMaxWarnings = 64;
constexpr int kMaxWarmUps = 8;  // any more count as failures
// Each level of a recursion would otherwise capture all the levels under it, to fail as they do.
constexpr ptrdiff_t kMaxNestedFallbacks = 4;
constexpr size_t kMaxKinds = 256;
// The captures in a row that may leave no entry before there is a pause.
constexpr size_t kGrace = 8;
constexpr size_t kGraceBehindBranch = 3;  // most such programs reach the cause on every path

thread_local std::vector<const Function*> running_eagerly;

}  // namespace

object Function::run_eagerly(const Invocation& call, bool in_parts) {
  ++counters_.eager_calls;
  transaction::communicator->begin_last_attempt();
  running_eagerly.push_back(this);
  const auto done = c10::make_scope_exit([] { running_eagerly.pop_back(); });
  TensorKind::Scopes scopes;
  for (const TensorKind* kind : TensorKind::all)
    scopes.push_back(kind->enter_fallback(call, options_.argument_names));
  const PartsInFallback parts(in_parts ? &owner_ : nullptr,
                              is_part() ? call.arguments[0] : call.function);
  object result =
      steal(PyObject_Vectorcall(call.function, call.arguments, call.positional, call.keywords));
  ++eager_returns;
  return result;
}

bool Function::keeps_falling_back() const {
  return std::ranges::count(running_eagerly, this) >= kMaxNestedFallbacks;
}

object Function::fall_back(const Invocation& call, const Fallback& fallback) {
  if (!fallback.may_raise) announce(fallback);
  object result = run_eagerly(call, fallback.in_parts);
  if (fallback.may_raise && options_.fullgraph) --eager_returns;  // the next line raises
  if (fallback.may_raise) announce(fallback);
  return result;
}

object Function::fall_back_from(const Invocation& call, size_t kind, Captured& captured) {
  if (captured.outcome == Outcome::WarmUp && ++warm_ups_ <= kMaxWarmUps) {
    warn({captured.reason + "; only this call runs eagerly"});
    return run_eagerly(call);
  }
  const bool may_raise = captured.outcome != Outcome::Refused;
  Fallback fallback{captured.reason, may_raise, !may_raise && captured.has_started,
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

  object result;
  try {
    if (may_raise) result = run_eagerly(call);
  } catch (const py::error_already_set&) {
    count_failure(true);
    throw;
  }
  captured.entry ? install(captured) : count_failure(false);
  announce(fallback);
  return result ? result : run_eagerly(call, fallback.in_parts);
}

std::optional<object> Function::skip_capture(const Invocation& call, size_t kind) {
  if (short_lived_.backoff.skips()) return fall_back(call, Fallback(short_lived_.last));
  auto found = failures_.find(kind);
  if (found == failures_.end()) found = failures_.find(0);  // the kinds that there was no room for
  if (found == failures_.end() || !found->second.backoff.skips()) return std::nullopt;
  // These are copies, since the call may change anything.
  const auto [key, failures] = *found;
  if (!failures.eager_raised) return fall_back(call, failures.last);
  object result = run_eagerly(call);
  failures_.erase(key);
  warn({options_.home + ": the calls before this one kept raising; only this call runs eagerly"});
  return result;
}

void Function::announce(const Fallback& fallback) {
  if (options_.fullgraph) throw_capture_error(fallback.reason);
  warn(fallback);
}

void Function::warn(const Fallback& fallback) {
  // The text of an error may have each call's values. And a part meets its owner's causes again,
  // and may name the values otherwise.
  const std::string& reason = fallback.reason;
  const std::string_view place = std::string_view(reason).substr(0, reason.find(": ") + 2);
  const auto is_same = [&](const std::string& earlier) {
    return is_part() || fallback.may_raise ? earlier.starts_with(place) : earlier == reason;
  };
  std::vector<std::string>& announced = owner_.announced_;
  if ((is_part() && !fallback.has_started) || announced.size() >= kMaxWarnings ||
      std::ranges::any_of(announced, is_same))
    return;
  announced.push_back(reason);
  const bool is_last = announced.size() == kMaxWarnings;
  hooks.warn(options_.name, reason + (is_last ? "; further causes will not be reported" : ""));
}

void Function::throw_capture_error(const std::string& reason) const {
  PyErr_SetString(hooks.capture_error.ptr(),
                  ("cannot capture " + options_.name + ": " + reason).c_str());
  throw py::error_already_set();
}

}  // namespace pliant::python
