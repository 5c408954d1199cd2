#include "transaction/operator_runs.h"

#include "aten/keys.h"
#include "aten/operators.h"
#include "aten/tensors.h"
#include "transaction/communicator.h"
#include "transaction/frontend_hooks.h"
#include "transaction/transaction.h"

namespace pliant::transaction {
namespace {

/// The tensors among an operator's arguments, in order.
struct Operands {
  Operands(const c10::FunctionSchema& schema, const Stack& stack) {
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, schema.arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      aten::for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (aten::is_written(schema.arguments()[i])) written.push_back(tensors.size());
        tensors.push_back(tensor);
        sizes.push_back(tensor.is_nested() ? std::vector<int64_t>() : tensor.sizes().vec());
      });
    }
  }

  Tensors tensors;
  std::vector<std::vector<int64_t>> sizes;
  std::vector<size_t> written;
};

bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() && a.is_alias_of(b);
}

/// All of a tensor's storage.
at::Tensor whole_storage(const at::Tensor& tensor) {
  return aten::alias_of(tensor, static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize()),
                        1, 0);
}

OperatorRun run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
                const Operands& operands, Transaction& transaction) {
  OperatorRun outcome{op, operands.sizes};
  const size_t position = communicator->position();
  Stack own = torch::jit::pop(stack, op.schema().arguments().size());
  try {
    const OutsideCall outside;
    aten::call_device_kernel(op, keys, &own);
    outcome.results = std::move(own);
  } catch (const std::exception&) {
    outcome.error = std::current_exception();
  }
  outcome.collectives = communicator->position() - position;

  const aten::BelowAutograd below;
  // One that was not saved stays as it is now, or comes back to that when the rest is undone.
  for (const size_t i : operands.written) {
    const at::Tensor& tensor = operands.tensors[i];
    if (std::optional<Snapshot> changes = transaction.keep_changes(tensor)) {
      outcome.writes.push_back({i, std::move(*changes)});
    } else {
      outcome.writes.push_back({i, aten::alias_of(tensor)});
    }
  }
  for (const c10::IValue& value : outcome.results) {
    aten::for_each_tensor(value, [&](const at::Tensor& result) {
      for (size_t i = 0; i < operands.tensors.size(); ++i) {
        if (share_storage(result, operands.tensors[i]))
          outcome.returned.emplace_back(i, operands.tensors[i]);
      }
    });
  }
  return outcome;
}

void repeat_effects(const OperatorRun& outcome, const Tensors& operands) {
  communicator->skip(outcome.collectives);
  for (const auto& [argument, contents] : outcome.writes) {
    const at::Tensor& target = operands[argument];
    if (const auto* changes = std::get_if<Snapshot>(&contents)) {
      changes->write_to(target);
    } else if (!is_same_view(target, std::get<at::Tensor>(contents))) {
      target.copy_(std::get<at::Tensor>(contents));
    }
  }
}

Stack results_of(const OperatorRun& outcome, const Tensors& operands, bool copies) {
  if (outcome.error) frontend.rethrow(outcome.error);
  std::vector<std::pair<at::Tensor, at::Tensor>> copied;  // results may share a storage
  const auto hand_out = [&](const at::Tensor& result) {
    const auto on = [&](const at::Tensor& memory, int64_t shift) {
      return aten::alias_of(memory, result.sizes(), result.strides(),
                            result.storage_offset() + shift);
    };
    for (const auto& [i, then] : outcome.returned) {
      if (result.is_same(then)) return operands[i];
    }
    for (const auto& [i, then] : outcome.returned) {
      if (share_storage(result, then) && result.dtype() == then.dtype())
        return on(operands[i], operands[i].storage_offset() - then.storage_offset());
    }
    if (!copies || !aten::is_plain(result)) return result;
    for (const auto& [original, copy] : copied) {
      if (original.is_alias_of(result) && original.dtype() == result.dtype()) return on(copy, 0);
    }
    return on(copied.emplace_back(result, whole_storage(result).clone()).second, 0);
  };
  Stack results;
  for (const c10::IValue& value : outcome.results)
    results.push_back(aten::map_tensors(value, hand_out));
  return results;
}

void run_once(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Journal* const journal = Journal::current();
  if (journal == nullptr || (journal->transaction == nullptr && !journal->operator_runs.has_next()))
    return aten::call_device_kernel(op, keys, stack);
  Transaction* const transaction = journal->transaction;
  const Operands operands(op.schema(), *stack);
  const OperatorRun* outcome = journal->operator_runs.repeat(
      [&](const OperatorRun& entry) { return entry.op == op && entry.sizes == operands.sizes; });
  if (outcome == nullptr && transaction == nullptr)
    return aten::call_device_kernel(op, keys, stack);

  const bool repeats = outcome != nullptr;
  if (!repeats)
    outcome = &journal->operator_runs.add(run(op, keys, *stack, operands, *transaction));
  const aten::BelowAutograd below;
  if (repeats) {
    torch::jit::drop(*stack, op.schema().arguments().size());
    repeat_effects(*outcome, operands.tensors);
    for (const size_t i : transaction != nullptr ? operands.written : std::vector<size_t>())
      transaction->keep_changes(operands.tensors[i]);
  }
  // A capture goes on to write to any tensor. A plan first copies one that something else holds.
  const bool copies = transaction != nullptr && transaction->kind() == Transaction::Kind::Capture;
  std::ranges::move(results_of(*outcome, operands.tensors, copies), std::back_inserter(*stack));
}

}  // namespace

bool journal_runs_of(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto* const known = new std::unordered_set<c10::OperatorHandle>;
  const std::lock_guard lock(mutex);
  if (known->contains(op)) return true;
  if (op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) return false;
  aten::intercept<&run_once>(op);
  known->insert(op);
  return true;
}

}  // namespace pliant::transaction
