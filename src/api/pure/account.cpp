#include "api/pure/account.h"

namespace pliant::api {
namespace {

void raise(const std::string& name, const std::string& reason) {
  throw CaptureError("pliant cannot capture " + name + ": " + reason);
}

driver::Tally count_call(Account& account) {
  const std::lock_guard lock(account.mutex);
  return driver::Tally(account.ledger.counters);
}

}  // namespace

Account::Account(const Options& options)
    : options{.name = "a function",
              .fullgraph = options.fullgraph,
              .trace_limit = options.recompile_limit},
      ledger({std::bind_front(&Account::warn, this), raise}) {
  TORCH_CHECK_VALUE(options.recompile_limit > 0, "pliant: recompile_limit must be at least 1");
}

/// The caller holds the lock. A warning's handler may wait, or call the function.
void Account::warn(const std::string& name, const std::string& reason) const {
  mutex.unlock();
  const auto relock = c10::make_scope_exit([&] { mutex.lock(); });
  TORCH_WARN("pliant runs ", name, " eagerly: ", reason);
}

Stats Account::stats() const {
  const std::lock_guard lock(mutex);
  const driver::Counters& counters = ledger.counters;
  return {counters.calls, counters.captures, counters.compiles, counters.eager_calls};
}

Account::Visit::Visit(Account& account) : account(account), tally(count_call(account)) {}

void Account::Visit::note_addition() {
  if (!std::exchange(has_added_, true)) ++account.additions_;
}

void Account::Visit::note_removal() {
  if (account.additions_ > 0) --account.additions_;  // one call may have added several
}

bool Account::Visit::may_add() {
  const std::lock_guard lock(account.mutex);
  if (has_room()) return true;
  account.ledger.announce_limit(
      account.options,
      "each plain number that an op is given costs a trace, and `sym_size` does not");
  return false;
}

void Account::Visit::add() {
  const std::lock_guard lock(account.mutex);
  note_addition();
}

void Account::Visit::note_eager_run() {
  const std::lock_guard lock(account.mutex);
  tally.note_eager_run();
}

void Account::Visit::announce(const std::string& reason) {
  const std::lock_guard lock(account.mutex);
  account.ledger.announce(account.options, {reason});
}

}  // namespace pliant::api
