#include "api/deferral/deferral.h"

#include "aten/keys.h"
#include "aten/operators.h"

namespace pliant::api {
namespace {

// Of the keys above autograd and autocast, capture takes the only other that has no fallback.
constexpr c10::DispatchKey kDeferred = aten::kFrontendKey;

thread_local Deferral* current = nullptr;

c10::impl::LocalDispatchKeySet local_keys() { return c10::impl::tls_local_dispatch_key_set(); }

}  // namespace

Deferral::Pause::Pause()
    : paused_(std::exchange(current, nullptr)),
      keys_(local_keys().included_.remove(kDeferred), local_keys().excluded_) {}

Deferral::Pause::~Pause() { current = paused_; }

Deferral* Deferral::active() {
  // A backward that the function starts runs for real, as do its hooks.
  return current != nullptr && current->graph_task_ == torch::autograd::get_current_graph_task_id()
             ? current
             : nullptr;
}

Flat Deferral::run(const detail::Function::Body& body, const Flat& arguments) {
  if (const char* obstacle = aten::Mode::current().obstacle()) {
    visit_.announce(obstacle);
    visit_.note_eager_run();
    return body(arguments);
  }
  Flat given{.numbers = arguments.numbers};
  std::unordered_map<const c10::TensorImpl*, size_t> firsts;
  for (const at::Tensor& real : arguments.tensors) {
    const auto [first, is_new] =
        firsts.try_emplace(real.unsafeGetTensorImpl(), given.tensors.size());
    given.tensors.push_back(is_new ? stand_in_for(real, false) : given.tensors[first->second]);
  }

  Flat results;
  try {
    const c10::impl::IncludeDispatchKeyGuard keys(kDeferred);
    current = this;
    const auto leave = c10::make_scope_exit([] { current = nullptr; });
    results = body(given);
  } catch (...) {
    flush();  // eager has made these writes, or has thrown earlier
    throw;
  }
  flush();
  for (at::Tensor& tensor : results.tensors) {
    if (const StandIn* stand_in = own(tensor)) tensor = at::Tensor(stand_in->real());
  }
  return results;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the last flush has applied what the function changed
Deferral::~Deferral() {
  for (const auto& weak : cells_) {
    const std::shared_ptr<Cell> cell = weak.lock();
    if (cell == nullptr) continue;
    cell->deferral = nullptr;
    cell->real.reset();  // an autograd node may hold the cell, through the sizes that it expects
    if (cell->stand_in != nullptr) cell->stand_in->retire();
  }
}

StandIn* Deferral::own(const at::Tensor& tensor) const {
  StandIn* stand_in = StandIn::of(tensor);
  return stand_in != nullptr && stand_in->cell()->deferral == this ? stand_in : nullptr;
}

std::shared_ptr<Cell> Deferral::make_cell() {
  auto cell = std::make_shared<Cell>(Cell{.deferral = this});
  cells_.push_back(cell);
  return cell;
}

at::Tensor Deferral::stand_in_for(const at::Tensor& real, bool is_shared) {
  if (!real.defined() || !aten::is_plain(real) || aten::has_tangent(real)) return real;
  const auto stand_in = c10::make_intrusive<StandIn>(
      make_cell(), Forecast{real.key_set(), real.dtype(), real.device()});
  stand_in->cell()->fill(real);
  stand_in->is_shared = is_shared;
  return at::Tensor(stand_in);
}

void Deferral::for_each_stand_in(const std::function<void(StandIn&)>& visit) {
  std::erase_if(cells_, [](const auto& cell) { return cell.expired(); });
  for (const auto& weak : cells_) {
    const std::shared_ptr<Cell> cell = weak.lock();
    if (cell != nullptr && cell->stand_in != nullptr) visit(*cell->stand_in);
  }
}

void Deferral::flush() {
  const std::lock_guard lock(mutex_);
  const Pause pause;
  if (const std::unique_ptr<Draft> draft = std::move(draft_)) draft->run();
  for_each_stand_in([](StandIn& stand_in) {
    if (stand_in.shows_history() || stand_in.has_changed_history()) stand_in.show_history();
  });
}

void Deferral::show_histories() {
  const std::lock_guard lock(mutex_);
  flush();
  for_each_stand_in(&StandIn::show_history);
}

void Deferral::note_exposed(const at::Tensor& real) {
  const std::lock_guard lock(mutex_);
  const c10::Storage& storage = real.storage();
  if (exposed_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl()).second)
    flush();
}

void Deferral::follow_shape(StandIn& stand_in) {
  if (stand_in.real().sizes() == at::IntArrayRef(*stand_in.cell()->sizes)) {
    stand_in.bind(stand_in.real());
  } else {
    stand_in.rebind(make_cell());
  }
}

void Deferral::intercept(const c10::OperatorHandle& op, Stack* stack) {
  Deferral* deferral = active();
  if (deferral == nullptr && current != nullptr && current->draft_) current->flush();
  const Pause pause;
  deferral != nullptr ? deferral->take(op, *stack) : op.callBoxed(stack);
}

void Deferral::take(const c10::OperatorHandle& op, Stack& stack) {
  const std::lock_guard lock(mutex_);
  const std::span arguments = std::span(stack).last(op.schema().arguments().size());
  const Operands operands = prepare(arguments);
  const Step::Op* step = can_wait(op) ? write_down(op, arguments) : nullptr;
  if (step == nullptr || !step->is_deferred) {
    if (step != nullptr && !step->refusal.empty()) {
      visit_.announce(step->refusal);
      visit_.note_eager_run();
    }
    run_now(op, stack, operands);
    return;
  }
  give_stand_ins(*step, stack, operands);
  // The function could tell that these wait: by reseeding, or through memory that it can reach.
  if (step->draws || operands.is_any_exposed ||
      (op.schema().is_mutable() && operands.is_first_shared))
    flush();
}

/// Ends the script if the op cannot join it.
Deferral::Operands Deferral::prepare(std::span<const c10::IValue> arguments) {
  Operands operands;
  for (const c10::IValue& argument : arguments)
    aten::for_each_tensor(argument, [&](const at::Tensor& x) { operands.tensors.push_back(x); });

  bool ends_script = false;
  bool mixes_dtypes = false;
  for (const at::Tensor& tensor : operands.tensors) {
    const StandIn* stand_in = own(tensor);
    const bool is_shared = stand_in == nullptr || stand_in->is_shared;
    if (&tensor == operands.tensors.data()) operands.is_first_shared = is_shared;
    mixes_dtypes |= tensor.dtype() != operands.tensors[0].dtype();
    operands.know_ranks &= stand_in == nullptr || stand_in->knows_rank;
    ends_script |= stand_in != nullptr && stand_in->has_changed_history();
    const at::Tensor& real = stand_in != nullptr ? stand_in->cell()->real : tensor;
    if (!real.defined()) continue;
    ends_script |= draft_ && draft_->is_stale(real);
    // Memory with no allocator is the function's own, as from `from_blob`, and may soon be gone.
    const c10::StorageImpl* storage =
        real.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    operands.is_any_exposed |= exposed_.contains(storage) ||
                               (is_shared && storage != nullptr && storage->allocator() == nullptr);
  }
  // Type promotion depends on which operands have no dimensions.
  if (ends_script || (mixes_dtypes && !operands.know_ranks)) {
    flush();
    operands.know_ranks = true;
  }
  return operands;
}

const Step::Op* Deferral::write_down(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments) {
  if (is_past_limit_) return nullptr;
  aten::Mode mode = aten::Mode::current();
  mode.grad = false;
  if (const char* obstacle = mode.obstacle()) {
    visit_.announce(obstacle);
    visit_.note_eager_run();
    return nullptr;
  }
  if (draft_ && draft_->mode() != mode) flush();
  if (!draft_) draft_ = std::make_unique<Draft>(*this, scripts_, visit_, mode);
  try {
    return draft_->write(op, arguments);
  } catch (const Draft::PastLimit&) {
    is_past_limit_ = true;
    visit_.note_eager_run();
    return nullptr;
  }
}

void Deferral::give_stand_ins(const Step::Op& step, Stack& stack, const Operands& operands) {
  const c10::FunctionSchema& schema = step.op.schema();
  torch::jit::drop(stack, schema.arguments().size());
  if (schema.is_mutable()) {
    stack.emplace_back(operands.tensors[0]);
    return;
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    if (step.results[i].keys.empty()) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const auto stand_in = c10::make_intrusive<StandIn>(make_cell(), step.results[i]);
    stand_in->knows_rank = operands.know_ranks && !step.chooses_rank;
    stand_in->is_shared = operands.is_first_shared && schema.returns()[i].alias_info() != nullptr;
    draft_->await(stand_in->cell(), i);
    stack.emplace_back(at::Tensor(stand_in));
  }
}

void Deferral::run_now(const c10::OperatorHandle& op, Stack& stack, const Operands& operands) {
  flush();
  const c10::FunctionSchema& schema = op.schema();
  const auto to_real = [&](const c10::IValue& item) -> c10::IValue {
    if (const auto number = Number::of(item))
      return aten::to_scalar(number->value().type(), number->value().hint());
    const StandIn* stand_in = item.isTensor() ? own(item.toTensor()) : nullptr;
    return stand_in != nullptr ? stand_in->real() : item;
  };
  for (c10::IValue& argument : std::span(stack).last(schema.arguments().size()))
    argument = map_items(argument, to_real);
  op.callBoxed(stack);

  if (schema.is_mutable()) {
    for (const at::Tensor& tensor : operands.tensors) {
      if (StandIn* stand_in = own(tensor)) follow_shape(*stand_in);
    }
    flush();  // for their histories
  }
  // A custom operator may return memory that it keeps.
  const bool is_shared = !schema.name().starts_with("aten::") ||
                         (operands.is_first_shared && schema.hasAnyAliasInfo());
  const auto to_stand_in = [&](const c10::IValue& item) -> c10::IValue {
    if (!item.isTensor()) return item;
    for (const at::Tensor& operand : operands.tensors) {
      const StandIn* stand_in = own(operand);
      if (item.toTensor().is_same(stand_in != nullptr ? stand_in->real() : operand)) return operand;
    }
    return stand_in_for(item.toTensor(), is_shared);
  };
  for (c10::IValue& result : std::span(stack).last(schema.returns().size()))
    result = map_items(result, to_stand_in);
}

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&Deferral::intercept>());
}
// NOLINTEND

}  // namespace pliant::api
