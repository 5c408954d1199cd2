#include "api/deferral/draft.h"

namespace pliant::api {
namespace {

enum class Tag : uint8_t { Input, Constant, Size, Arithmetic, Op, Hole, Return };

/// The arguments, with None for each tensor and symbolic number.
Stack without_values(std::span<const c10::IValue> arguments,
                     std::span<const Step::Op::Hole> holes) {
  Stack stack;
  for (const c10::IValue& argument : arguments)
    stack.push_back(map_items(argument, std::identity()));
  for (const auto& [argument, item, value] : holes) {
    if (item < 0) {
      stack[argument] = {};
    } else {
      stack[argument].toList().set(item, c10::IValue());
    }
  }
  return stack;
}

}  // namespace

Draft::Draft(const Deferral& owner, Scripts& scripts, Account::Visit& visit, const aten::Mode& mode)
    : owner_(owner), scripts_(scripts), visit_(visit), mode_(mode), last_(scripts.root(mode)) {}

bool Draft::is_stale(const at::Tensor& real) const {
  const auto it = known_inputs_.find(real.unsafeGetTensorImpl());
  return it != known_inputs_.end() && it->second.required_grad != real.requires_grad();
}

/// The step with the present key.
const Step* Draft::find_or_add(const std::function<std::optional<Step>()>& make) {
  if (const Step* step = scripts_.find(key_)) return step;
  if (!visit_.may_add()) throw PastLimit();
  std::optional<Step> step = make();
  if (!step) return nullptr;
  visit_.add();
  return scripts_.add(key_, std::move(*step));
}

ValueId Draft::append(const Step* step, size_t values) {
  last_ = script_.emplace_back(step);
  return std::exchange(values_, values_ + static_cast<ValueId>(values));
}

ValueId Draft::write_input(const at::Tensor& real, bool has_fixed_sizes) {
  if (const auto it = known_inputs_.find(real.unsafeGetTensorImpl()); it != known_inputs_.end())
    return it->second.id;
  key_.start(last_) << Tag::Input << has_fixed_sizes << real.key_set().raw_repr()
                    << real.scalar_type() << real.dim();
  const ValueId id =
      append(find_or_add([&] { return Step{Step::Input{inputs_.size(), has_fixed_sizes}}; }));
  inputs_.push_back(real);
  known_inputs_.emplace(real.unsafeGetTensorImpl(), Input{id, real.requires_grad()});
  return id;
}

ValueId Draft::write(const Cell& cell) {
  if (cell.id >= 0) return cell.id;
  cell.compute();  // which throws if its op has failed
  return write_input(cell.real, false);
}

ValueId Draft::write(const c10::intrusive_ptr<Number>& number) {
  if (const auto it = known_numbers_.find(number); it != known_numbers_.end()) return it->second;
  const auto* size = std::get_if<Number::Size>(&number->formula());
  Step step;
  if (const auto* formula = std::get_if<Number::Arithmetic>(&number->formula())) {
    const ValueId left = write(formula->left);
    const ValueId right = write(formula->right);
    key_.start(last_) << Tag::Arithmetic << formula->function << left << right;
    step.action = Step::Arithmetic{formula->function, left, right};
  } else if (size != nullptr && size->cell->deferral == &owner_ &&
             (size->cell->id >= 0 || size->cell->real.defined())) {
    const ValueId tensor = write(*size->cell);
    key_.start(last_) << Tag::Size << tensor << size->dim;
    step.action = Step::Size{tensor, size->dim};
  } else {
    const Expr value = number->value();
    key_.start(last_) << Tag::Constant << value.type() << value.hint();
    step.action = Step::Constant{value};
  }
  return known_numbers_[number] = append(find_or_add([&] { return std::move(step); }));
}

/// Nothing if the item is a constant.
std::optional<ValueId> Draft::write(const c10::IValue& item) {
  if (const auto number = Number::of(item)) return write(number);
  if (!item.isTensor() || !item.toTensor().defined()) return std::nullopt;
  const StandIn* stand_in = StandIn::of(item.toTensor());
  if (stand_in != nullptr && stand_in->cell()->deferral == &owner_) return write(*stand_in->cell());
  // What an earlier call has made and kept, such as a cache, is likelier to grow than a parameter.
  return write_input(item.toTensor(), stand_in == nullptr);
}

const Step::Op* Draft::write(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) {
  const auto items_of = [](const c10::IValue& argument) {
    return argument.isList() ? argument.toListRef() : c10::ArrayRef(argument);
  };
  c10::SmallVector<Step::Op::Hole, 8> holes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for (int k = 0; const c10::IValue& item : items_of(arguments[i])) {
      if (const auto value = write(item))
        holes.push_back({i, arguments[i].isList() ? k : -1, *value});
      ++k;
    }
  }

  const bool grad_mode = at::GradMode::is_enabled();
  key_.start(last_) << Tag::Op << &op.schema() << grad_mode;
  for (const auto& [argument, item, value] : holes) key_ << Tag::Hole << value;
  if (!std::ranges::all_of(arguments, [&](const c10::IValue& x) { return key_.add(x); }))
    return nullptr;
  const Step* step = find_or_add([&]() -> std::optional<Step> {
    Step::Op made{op, without_values(arguments, holes), {holes.begin(), holes.end()}, grad_mode};
    if (!probe_.examine(made, script_, inputs_, live_values())) return std::nullopt;
    return Step{std::move(made)};
  });
  if (step == nullptr) return nullptr;
  const auto& action = std::get<Step::Op>(step->action);
  if (action.is_deferred) first_result_ = append(step, action.results.size());
  return &action;
}

void Draft::await(const std::shared_ptr<Cell>& cell, size_t result) {
  cell->id = first_result_ + static_cast<ValueId>(result);
  waiting_.push_back(cell);
}

std::vector<ValueId> Draft::live_values() {
  std::erase_if(waiting_, [](const auto& cell) { return cell.expired(); });
  std::vector<ValueId> ids;
  for (const auto& cell : waiting_) ids.push_back(cell.lock()->id);
  return ids;
}

void Draft::run() {
  if (first_result_ < 0) return;
  known_numbers_.clear();  // which keep cells alive
  probe_ = {};
  const std::vector<ValueId> results = live_values();
  std::vector<std::shared_ptr<Cell>> cells;
  for (const auto& cell : waiting_) cells.emplace_back(cell.lock())->id = -1;
  Flat made = run_script(results);
  for (size_t i = 0; i < cells.size(); ++i) cells[i]->fill(std::move(made.tensors[i]));
}

Flat Draft::run_script(const std::vector<ValueId>& results) {
  const at::ThreadLocalStateGuard state(thread_state_);
  // The ops are to see their inputs as they were: a function may freeze parameters for a while.
  Tensors stale;
  std::ranges::copy_if(inputs_, std::back_inserter(stale),
                       [&](const auto& x) { return is_stale(x); });
  const auto toggle = [&] {
    for (const at::Tensor& tensor : stale) tensor.set_requires_grad(!tensor.requires_grad());
  };
  toggle();
  const auto restore = c10::make_scope_exit(toggle);

  const Flat arguments{.tensors = std::move(inputs_)};
  key_.start(last_) << Tag::Return;
  for (const ValueId id : results) key_ << id;
  try {
    const Step* end = find_or_add([&] {
      return Step{Step::Return{
          std::make_unique<CompiledPure>(function_of(script_, results), visit_.account)}};
    });
    return std::get<Step::Return>(end->action).compiled->call(arguments, visit_);
  } catch (const PastLimit&) {
    visit_.note_eager_run();
    return function_of(script_, results).body(arguments);
  }
}

}  // namespace pliant::api
