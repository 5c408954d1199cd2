// A call of a compiled function may take several attempts: plans whose checks fail, captures, and
// at last an eager run. The caller must see the effects of one.
//
// Writes to tensors are made in place, and undone. What cannot be undone happens once, and later
// attempts take its outcome from a journal: a custom operator, a collective, and a random draw that
// another thread's has followed.
#pragma once

#include "transaction/draws.h"
#include "transaction/operator_runs.h"

namespace pliant::transaction {

class Transaction;

/// What the attempts at one call have done that the next may not do again.
struct Journal {
  Draws draws;
  OperatorRuns operator_runs;
  Transaction* transaction = nullptr;  // none in an eager attempt

  /// That of the call which this thread is in, or null.
  static Journal* current();
};

/// Lasts as long as one call, and gives it a journal.
class JournalScope {
 public:
  JournalScope();
  JournalScope(const JournalScope&) = delete;
  JournalScope& operator=(const JournalScope&) = delete;
  ~JournalScope();

  [[nodiscard]] Journal& journal() const { return *journal_; }

 private:
  Journal own_;
  Journal* outer_;
  Journal* journal_;
};

/// While it lives, what this thread does is no part of any call, and is never undone.
class OutsideCall {
 public:
  OutsideCall();
  OutsideCall(const OutsideCall&) = delete;
  OutsideCall& operator=(const OutsideCall&) = delete;
  ~OutsideCall();

 private:
  Journal* journal_;
};

/// A capture, or a run of a plan. It is rolled back when it ends, unless it was committed.
class Transaction {
 public:
  enum class Kind : uint8_t { Plan, Capture };

  explicit Transaction(Kind kind);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  /// To be called before the region is written.
  void save(Region region) { undo_.emplace_back(std::move(region)); }
  /// For a tensor that was just saved whole: keeps only what has changed of it since, and returns
  /// the new contents of that. Nothing if it was not saved.
  std::optional<Snapshot> keep_changes(const at::Tensor& tensor);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool has_effects() const;

  /// What it has done so far is there to stay.
  void commit();
  void roll_back();

 private:
  Kind kind_;
  std::optional<JournalScope> scope_;
  Journal& journal_;
  Transaction* outer_;
  size_t first_draw_;
  size_t first_run_;
  std::vector<Snapshot> undo_;
};

}  // namespace pliant::transaction
