#include "api/deferral/script.h"

#include "capture/record/recorder.h"

namespace pliant::api {
namespace {

using capture::Recorder;

c10::IValue to_argument(const Value& value) {
  if (const auto* tensor = std::get_if<at::Tensor>(&value)) return *tensor;
  const Expr number = std::get<Expr>(value);
  if (number.is_constant()) return aten::to_scalar(number.type(), number.hint());
  const c10::SymNode node = Recorder::current()->node_of(number);
  return node->is_int() ? c10::IValue(c10::SymInt(node)) : c10::IValue(c10::SymFloat(node));
}

Expr size_of(const at::Tensor& tensor, int64_t dim) {
  Recorder* recorder = Recorder::current();
  return recorder != nullptr ? recorder->expr_of(tensor.sym_size(dim)) : Expr(tensor.size(dim));
}

/// The position of the last step that reads each value, or the end if it is kept.
std::unordered_map<ValueId, size_t> last_uses(std::span<const Step* const> steps,
                                              std::span<const ValueId> kept) {
  std::unordered_map<ValueId, size_t> last;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (const auto* size = std::get_if<Step::Size>(&steps[i]->action)) last[size->tensor] = i;
    if (const auto* op = std::get_if<Step::Op>(&steps[i]->action)) {
      for (const Step::Op::Hole& hole : op->holes) last[hole.value] = i;
    }
  }
  for (const ValueId id : kept) last[id] = steps.size();
  return last;
}

}  // namespace

Stack arguments_of(const Step::Op& op, const std::vector<Value>& values) {
  Stack stack;
  for (const c10::IValue& argument : op.arguments)
    stack.push_back(argument.isList() ? c10::IValue(argument.toList().copy()) : argument);
  for (const auto& [argument, item, value] : op.holes) {
    if (item < 0) {
      stack[argument] = to_argument(values[value]);
    } else {
      stack[argument].toList().set(item, to_argument(values[value]));
    }
  }
  return stack;
}

void play(std::span<const Step* const> steps, const Tensors& inputs, std::vector<Value>& values,
          std::span<const ValueId> kept, const Caller& call) {
  const std::unordered_map<ValueId, size_t> last = last_uses(steps, kept);
  std::vector<std::vector<size_t>> dying(steps.size() + 1);
  const auto number = [&](ValueId id) { return std::get<Expr>(values[id]); };
  for (size_t i = 0; i < steps.size(); ++i) {
    std::visit(
        ir::Overloaded{[&](const Step::Input& step) { values.emplace_back(inputs[step.index]); },
                       [&](const Step::Constant& step) { values.emplace_back(step.value); },
                       [&](const Step::Size& step) {
                         values.emplace_back(
                             size_of(std::get<at::Tensor>(values[step.tensor]), step.dim));
                       },
                       [&](const Step::Arithmetic& step) {
                         values.emplace_back(step.function(number(step.left), number(step.right)));
                       },
                       [&](const Step::Op& step) {
                         Stack stack = arguments_of(step, values);
                         const at::AutoGradMode mode(step.grad_mode);
                         call(step.op, stack);
                         for (c10::IValue& result : stack) {
                           const auto use = last.find(static_cast<ValueId>(values.size()));
                           dying[use != last.end() ? use->second : i].push_back(values.size());
                           values.emplace_back(std::move(result).toTensor());
                         }
                       },
                       [](const Step::Return& /*step*/) {}},
        steps[i]->action);
    for (const size_t id : dying[i]) values[id] = {};
  }
}

PureFunction function_of(Script script, std::vector<ValueId> results) {
  std::vector<bool> has_fixed_sizes;
  for (const Step* step : script) {
    if (const auto* input = std::get_if<Step::Input>(&step->action))
      has_fixed_sizes.push_back(input->has_fixed_sizes);
  }
  const auto body = [script = std::move(script), results = std::move(results)](const Flat& given) {
    std::vector<Value> values;
    play(script, given.tensors, values, results,
         [](const c10::OperatorHandle& op, Stack& stack) { op.callBoxed(stack); });
    Flat made;
    for (const ValueId id : results) made.tensors.push_back(std::get<at::Tensor>(values[id]));
    return made;
  };
  return {body, std::move(has_fixed_sizes)};
}

bool StepKey::add(const c10::IValue& argument) {
  if (argument.isNone()) {
    *this << 'n';
  } else if (argument.isTensor() && !argument.toTensor().defined()) {
    *this << 'u';
  } else if (argument.isTensor() || argument.isSymInt() || argument.isSymFloat()) {
    *this << 'h';
    // Capture would take it for a tensor with no dimensions, which promotes otherwise.
    return !argument.isTensor() || !argument.unsafeToTensorImpl()->is_wrapped_number();
  } else if (argument.isInt()) {
    *this << 'i' << argument.toInt();
  } else if (argument.isBool()) {
    *this << 'b' << argument.toBool();
  } else if (argument.isDouble()) {
    *this << 'f' << argument.toDouble();
  } else if (argument.isComplexDouble()) {
    *this << 'c' << argument.toComplexDouble().real() << argument.toComplexDouble().imag();
  } else if (argument.isDevice()) {
    *this << 'd' << argument.toDevice().type() << argument.toDevice().index();
  } else if (argument.isString()) {
    *this << 's' << argument.toStringRef().size();
    bytes_ += argument.toStringRef();
  } else if (argument.isList()) {
    *this << 'l' << argument.toListRef().size();
    return std::ranges::all_of(argument.toListRef(), [&](const auto& item) { return add(item); });
  } else {
    return false;
  }
  return true;
}

const void* Scripts::root(const aten::Mode& mode) {
  const std::lock_guard lock(mutex_);
  const auto it = std::ranges::find(modes_, mode);
  return it != modes_.end() ? &*it : &modes_.emplace_back(mode);
}

const Step* Scripts::find(const StepKey& key) const {
  const std::shared_lock lock(mutex_);
  const auto it = steps_.find(key.bytes());
  return it != steps_.end() ? &it->second : nullptr;
}

const Step* Scripts::add(const StepKey& key, Step step) {
  const std::lock_guard lock(mutex_);
  return &steps_.try_emplace(key.bytes(), std::move(step)).first->second;
}

}  // namespace pliant::api
