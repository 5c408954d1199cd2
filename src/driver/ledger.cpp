#include "driver/ledger.h"

namespace pliant::driver {

void Ledger::announce(const Options& options, const Fallback& fallback) {
  options.fullgraph ? raise(options, fallback.reason) : warn(options, fallback);
}

void Ledger::announce_limit(const Options& options, const std::string& why) {
  announce(options, {c10::str(why, why.empty() ? "" : "; ", "the recompile_limit of ",
                              options.trace_limit, " is reached")});
  has_announced_limit = true;
}

void Ledger::warn(const Options& options, const Fallback& fallback) {
  constexpr size_t kMaxWarnings = 64;
  // The text of an error may have each call's values. And a part meets its owner's causes
  // again, and may name the values otherwise. Those are told apart by their lines alone.
  const bool goes_by_line = !options.home.empty() && (options.is_part || fallback.may_raise);
  const std::string& reason = fallback.reason;
  const std::string_view line = std::string_view(reason).substr(0, reason.find(": ") + 2);
  const auto is_same = [&](const std::string& earlier) {
    return goes_by_line ? earlier.starts_with(line) : earlier == reason;
  };
  if ((options.is_part && !fallback.has_started) || warnings_.size() >= kMaxWarnings ||
      std::ranges::any_of(warnings_, is_same))
    return;
  warnings_.push_back(reason);
  const bool is_last = warnings_.size() == kMaxWarnings;
  voice_.warn(options.name, reason + (is_last ? "; further causes will not be reported" : ""));
}

void Ledger::note_graph(std::span<const std::string> texts) {
  bool is_new = true;
  for (const std::string& text : texts) {
    if (!text.empty()) is_new &= graphs_.insert(std::hash<std::string>()(text)).second;
  }
  if (is_new) ++counters.compiles;
}

void Ledger::reset() {
  const Ledger dropped = std::exchange(*this, Ledger(voice_));
  costs = dropped.costs;  // which a plan that is still running adds to
  costs->seconds = 0;
  costs->cache_hits = 0;
}

}  // namespace pliant::driver
