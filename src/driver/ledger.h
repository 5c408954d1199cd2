// What a compiled function has done so far, and what its user has been told.
#pragma once

#include "driver/cache_entry.h"

namespace pliant::driver {

struct Options {
  std::string name;
  std::string home;  // the file and line of its definition, where there is one
  bool fullgraph = false;
  size_t trace_limit = 0;
  int64_t bucket_bytes = 0;
  bool zero_padding = false;
  /// Whether it serves a part of a function whose Python runs natively, in that one's ledger.
  bool is_part = false;
};

struct Counters {
  int64_t calls = 0;
  int64_t captures = 0;
  int64_t compiles = 0;
  int64_t eager_calls = 0;
  int64_t collectives = 0;  // of the last call
};

/// Counts one call, once, in however many pieces it runs.
class Tally {
 public:
  explicit Tally(Counters& counters) : counters_(counters) { ++counters.calls; }

  void note_eager_run() {
    if (!std::exchange(is_eager_, true)) ++counters_.eager_calls;
  }
  void note_collectives(int64_t count) { counters_.collectives = count; }
  [[nodiscard]] bool is_eager() const { return is_eager_; }

 private:
  Counters& counters_;
  bool is_eager_ = false;
};

/// Why a call runs eagerly, and how.
struct Fallback {
  std::string reason;
  /// Eager may raise too, and then its error is the one to show. So the warning comes afterwards.
  bool may_raise = false;
  bool compiles_submodules = false;
  bool has_started = true;  // as in Captured
};

class Ledger {
 public:
  /// How a front end tells its user that the function of this name runs eagerly.
  struct Voice {
    using Message = std::function<void(const std::string& name, const std::string& reason)>;
    Message warn;
    Message raise;
  };
  explicit Ledger(Voice voice) : voice_(std::move(voice)) {}

  /// Raises under `fullgraph`, and else warns.
  void announce(const Options& options, const Fallback& fallback);
  /// `why` is the reason that no trace serves the call.
  void announce_limit(const Options& options, const std::string& why);
  /// Once for each cause.
  void warn(const Options& options, const Fallback& fallback);
  void raise(const Options& options, const std::string& reason) const {
    voice_.raise(options.name, reason);
  }
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

  /// Counts a compile, unless a graph with one of these texts has been compiled before.
  void note_graph(std::span<const std::string> texts);

  void reset();

  Counters counters;
  kernel::SharedCosts costs = std::make_shared<kernel::Costs>();
  EntryPtr ran_last;
  bool has_announced_limit = false;
  bool has_announced_ban = false;

 private:
  Voice voice_;
  std::vector<std::string> warnings_;
  std::unordered_set<size_t> graphs_;  // digests
};

}  // namespace pliant::driver
