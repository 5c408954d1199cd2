#include "api/pure/function.h"

#include "transaction/communicator.h"
#include "transaction/transaction.h"

namespace pliant::api {

using Verdict = Trace::Outcome::Verdict;

Flat Traces::call(const Flat& arguments, Ledger::Call& call) {
  transaction::communicator->enter_call(0);
  const auto leave = c10::make_scope_exit([] { transaction::communicator->leave_call(); });
  const transaction::JournalScope journal;
  Flat results;
  const Trace::Outcome outcome = replay(arguments, results);
  if (outcome.verdict == Verdict::Served) return results;
  return outcome.verdict == Verdict::Missed ? capture_and_call(arguments, call)
                                            : run_eagerly(arguments, outcome, call);
}

Flat Traces::capture_and_call(const Flat& arguments, Ledger::Call& call) {
  std::unique_lock lock(capturing_);
  remove_spent(call);
  Flat results;
  Trace::Outcome outcome;
  std::shared_ptr<const Trace> refused;
  // Another thread may have captured this very call. And a first call may set up state lazily, so
  // that its own trace does not fit: hence two tries.
  for (int tries = 0; !refused; ++tries) {
    outcome = replay(arguments, results);
    if (outcome.verdict == Verdict::Served) return results;
    if (outcome.verdict != Verdict::Missed || !call.may_add()) break;
    if (tries == 2) {
      outcome = {Verdict::Refused, "its trace does not fit the very call that it was made from"};
      break;
    }
    const auto trace = std::make_shared<const Trace>(function_, arguments);
    call.note_captures(trace->attempts);
    if (trace->refusal.empty()) {
      call.note_graph(trace->graph);
      add(trace, call);
    } else {
      refused = trace;
      outcome = {trace->threw ? Verdict::Failed : Verdict::Refused, trace->refusal};
    }
  }
  lock.unlock();
  results = run_eagerly(arguments, outcome, call);
  if (refused && refused->is_lasting) add(refused, call);
  return results;
}

Flat Traces::run_eagerly(const Flat& arguments, const Trace::Outcome& outcome,
                         Ledger::Call& call) const {
  if (outcome.verdict == Verdict::Refused) call.announce(outcome.reason);
  call.note_eager_run();
  transaction::communicator->begin_last_attempt();
  Flat results = function_.body(arguments);
  // Only now, since eager may throw too, and then its error is the one to show.
  if (outcome.verdict == Verdict::Failed) call.announce(outcome.reason);
  return results;
}

Trace::Outcome Traces::replay(const Flat& arguments, Flat& results) const {
  const std::shared_ptr<const List> traces = list();
  for (const auto& trace : *traces) {
    if (Trace::Outcome outcome = trace->run(arguments, results); outcome.verdict != Verdict::Missed)
      return outcome;
  }
  return {};
}

std::shared_ptr<const Traces::List> Traces::list() const {
  const std::lock_guard lock(mutex_);
  return list_;
}

void Traces::add(const std::shared_ptr<const Trace>& trace, Ledger::Call& call) {
  const std::lock_guard lock(mutex_);
  List traces = *list_;
  traces.insert(trace->refusal.empty() ? traces.begin() : traces.end(), trace);
  list_ = std::make_shared<const List>(std::move(traces));
  call.note_addition();
}

void Traces::remove_spent(Ledger::Call& call) {
  const std::lock_guard lock(mutex_);
  List traces = *list_;
  call.note_removals(std::erase_if(traces, [](const auto& trace) { return trace->is_spent(); }));
  list_ = std::make_shared<const List>(std::move(traces));
}

}  // namespace pliant::api
