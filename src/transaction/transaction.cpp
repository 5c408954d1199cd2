#include "transaction/transaction.h"

#include <ranges>

namespace pliant::transaction {
namespace {

thread_local Journal* current_journal = nullptr;

}  // namespace

Journal* Journal::current() { return current_journal; }

// A call that is part of another's attempt may have to repeat what that one has done before.
JournalScope::JournalScope() : outer_(current_journal) {
  const bool joins =
      outer_ != nullptr && (outer_->transaction != nullptr || outer_->draws.has_next() ||
                            outer_->operator_runs.has_next());
  journal_ = current_journal = joins ? outer_ : &own_;
}

JournalScope::~JournalScope() { current_journal = outer_; }

OutsideCall::OutsideCall() : journal_(std::exchange(current_journal, nullptr)) {}
OutsideCall::~OutsideCall() { current_journal = journal_; }

Transaction::Transaction(Kind kind)
    : kind_(kind),
      journal_(current_journal != nullptr ? *current_journal : scope_.emplace().journal()),
      outer_(std::exchange(journal_.transaction, this)),
      first_draw_(journal_.draws.next),
      first_run_(journal_.operator_runs.next) {}

// NOLINTNEXTLINE(bugprone-exception-escape): each snapshot goes back where it was taken
Transaction::~Transaction() {
  roll_back();
  journal_.transaction = outer_;
}

void Transaction::roll_back() {
  for (; !undo_.empty(); undo_.pop_back()) undo_.back().restore();
  Draws& draws = journal_.draws;
  while (draws.entries.size() > first_draw_ && draws.entries.back()->take_back())
    draws.entries.pop_back();
  draws.next = first_draw_;
  journal_.operator_runs.next = first_run_;
}

std::optional<Snapshot> Transaction::keep_changes(const at::Tensor& tensor) {
  const auto newest_first = std::views::reverse(undo_);
  const auto saved = std::ranges::find_if(
      newest_first, [&](const Snapshot& snapshot) { return snapshot.is_all_of(tensor); });
  return saved != newest_first.end() ? std::optional(saved->keep_changes()) : std::nullopt;
}

bool Transaction::has_effects() const {
  return !undo_.empty() || journal_.draws.entries.size() > first_draw_ ||
         journal_.operator_runs.entries.size() > first_run_;
}

void Transaction::commit() {
  undo_.clear();
  journal_.draws.forget_since(first_draw_);
  journal_.operator_runs.forget_since(first_run_);
}

}  // namespace pliant::transaction
