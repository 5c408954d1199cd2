#include "api/pure/ledger.h"

namespace pliant::api {

Ledger::Ledger(const Options& options) : options_(options) {
  TORCH_CHECK_VALUE(options.recompile_limit > 0, "pliant: recompile_limit must be at least 1");
}

bool Ledger::Call::may_add() {
  const size_t limit = ledger_.options_.recompile_limit;
  if (has_added_ || ledger_.additions_ < limit) return true;
  announce(
      "the recompile_limit of " + std::to_string(limit) +
      " is reached. Each plain number that an op is given costs a trace, and `sym_size` does not");
  return false;
}

void Ledger::Call::note_addition() {
  if (!std::exchange(has_added_, true)) ++ledger_.additions_;
}

void Ledger::Call::note_graph(const std::string& canonical_text) {
  const std::lock_guard lock(ledger_.mutex_);
  if (ledger_.graphs_.insert(std::hash<std::string>()(canonical_text)).second) ++ledger_.compiles_;
}

void Ledger::Call::note_eager_run() {
  if (!std::exchange(is_eager_, true)) ++ledger_.eager_calls_;
}

void Ledger::Call::announce(const std::string& reason) {
  constexpr size_t kMaxWarnings = 64;  // a reason may name the sizes of its call
  if (ledger_.options_.fullgraph) throw CaptureError("pliant cannot capture a function: " + reason);
  {
    const std::lock_guard lock(ledger_.mutex_);
    std::unordered_set<size_t>& reasons = ledger_.reasons_;
    if (reasons.size() >= kMaxWarnings || !reasons.insert(std::hash<std::string>()(reason)).second)
      return;
  }
  TORCH_WARN("pliant runs a function eagerly: ", reason);
}

}  // namespace pliant::api
