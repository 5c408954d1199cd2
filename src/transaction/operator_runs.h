// Custom operators in a transaction. Nothing says what else one does besides returning tensors, so
// it runs once for each call, and later attempts are given its outcome.
#pragma once

#include "transaction/log.h"
#include "transaction/undo.h"

namespace pliant::transaction {

struct OperatorRun {
  c10::OperatorHandle op;
  std::vector<std::vector<int64_t>> sizes;  // of the tensors among its arguments
  /// What it made of an argument that it writes: the changes if they are undone, and else all.
  struct Write {
    size_t argument;
    std::variant<Snapshot, at::Tensor> contents;
  };
  std::vector<Write> writes;
  Stack results;
  std::vector<std::pair<size_t, at::Tensor>> returned;  // the arguments that a result is a view of
  std::exception_ptr error;
  size_t collectives = 0;
};
using OperatorRuns = Log<OperatorRun>;

/// From now on, a thread's calls of a custom operator go to its journal, if it has one. Returns
/// false if they cannot, since the operator chooses its device by itself.
[[nodiscard]] bool journal_runs_of(const c10::OperatorHandle& op);

}  // namespace pliant::transaction
