// What a compiled C++ function has done so far, and what its options still allow.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "pliant/compile.h"

namespace pliant::api {

class Ledger {
 public:
  explicit Ledger(const Options& options);

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Stats stats() const { return {calls_, captures_, compiles_, eager_calls_}; }

  /// One call's entries. However many pieces it runs in, it counts once as an eager call, and once
  /// against `recompile_limit`.
  class Call {
   public:
    explicit Call(Ledger& ledger) : ledger_(ledger) { ++ledger.calls_; }

    /// Whether the limit lets this call leave something behind for later ones. If not, announces
    /// it.
    [[nodiscard]] bool may_add();
    void note_addition();
    void note_removals(size_t count) { ledger_.additions_ -= count; }
    void note_captures(int count) { ledger_.captures_ += count; }
    void note_graph(const std::string& canonical_text);
    void note_eager_run();

    /// Warns once for each reason to run eagerly, or under `fullgraph` throws.
    void announce(const std::string& reason);

   private:
    Ledger& ledger_;
    bool has_added_ = false;
    bool is_eager_ = false;
  };

 private:
  Options options_;
  std::atomic<int64_t> calls_ = 0, captures_ = 0, compiles_ = 0, eager_calls_ = 0;
  std::atomic<size_t> additions_ = 0;
  std::mutex mutex_;  // for the digests
  std::unordered_set<size_t> graphs_, reasons_;
};

}  // namespace pliant::api
