// What the pure functions behind one compiled C++ function share: a ledger, a lock and a limit.
#pragma once

#include <mutex>

#include "driver/ledger.h"
#include "pliant/compile.h"

namespace pliant::api {

class Account {
 public:
  explicit Account(const Options& options);

  [[nodiscard]] Stats stats() const;

  /// One call by the user. However many pieces it runs in, it counts once as an eager call, and
  /// once against `recompile_limit`.
  class Visit {
   public:
    explicit Visit(Account& account);

    Account& account;
    driver::Tally tally;

    // These three need the account's lock.
    [[nodiscard]] bool has_room() const {
      return has_added_ || account.additions_ < account.options.trace_limit;
    }
    void note_addition();
    void note_removal();

    // These take it.
    /// Whether the limit lets this call leave something behind. If not, announces that.
    [[nodiscard]] bool may_add();
    void add();
    void note_eager_run();
    /// Warns once for each reason to run eagerly, or under `fullgraph` throws.
    void announce(const std::string& reason);

   private:
    bool has_added_ = false;
  };

  const driver::Options options;
  /// It is to the drivers what the GIL is to Python's.
  mutable std::mutex mutex;
  driver::Ledger ledger;

 private:
  void warn(const std::string& name, const std::string& reason) const;

  size_t additions_ = 0;
};

}  // namespace pliant::api
