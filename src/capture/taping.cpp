#include "capture/taping.h"

#include "capture/global.h"
#include "capture/library.h"
#include "runtime/mode.h"

namespace pliant::capture {

using runtime::Tape;

namespace {

std::string type_text(const at::Tensor& tensor) {
  const Traced& traced = *Traced::of(tensor);
  return c10::str(tensor.scalar_type(), to_string(traced.window().sizes),
                  traced.is_global() ? traced.part().sharding->to_string() : "", "\n");
}

}  // namespace

int Taping::name(const at::Tensor& traced) {
  int& number = Traced::of(traced)->taped_as;
  if (number < 0) number = tape_.tensors++;
  return number;
}

int Taping::number_of(const at::Tensor& traced) {
  const Traced& impl = *Traced::of(traced);
  if (impl.taped_as < 0 && impl.copy_of >= 0)
    tape_.steps.emplace_back(Tape::Detach{impl.copy_of, name(traced)});
  return impl.taped_as;
}

void Taping::add_input(const at::Tensor& traced, size_t index) {
  tape_.steps.emplace_back(Tape::Input{index, false, name(traced)});
}

void Taping::add_constant(const at::Tensor& traced, at::Tensor value) {
  tape_.steps.emplace_back(Tape::Constant{std::move(value), name(traced)});
}

void Taping::probe(const at::Tensor& traced) {
  if (!traced.requires_grad() || traced.is_inference()) return;
  // A view whose base was written makes its history anew, by calling ops.
  const bool was_inside = std::exchange(is_inside_op_, true);
  const auto leave = c10::make_scope_exit([&] { is_inside_op_ = was_inside; });
  const int number = number_of(traced);
  if (traced.is_view())
    probes_.push_back({tape_.steps.size(), number, true,
                       torch::autograd::impl::gradient_edge(at::Tensor(traced._base()))});
  probes_.push_back(
      {tape_.steps.size(), number, false, torch::autograd::impl::gradient_edge(traced)});
  if (const Traced& impl = *Traced::of(traced); impl.is_global())
    shardings_.emplace(probes_.back().edge, impl.part().sharding);
}

std::shared_ptr<const Sharding> Taping::sharding_at(const Edge& edge) const {
  const auto it = shardings_.find(edge);
  return it != shardings_.end() ? it->second : nullptr;
}

at::Tensor Taping::record(const at::Tensor& operand, Tape::Conversion step, bool in_backward,
                          const std::function<at::Tensor()>& run) {
  if (is_inside_op_ || in_backward) return run();
  is_inside_op_ = true;
  const auto leave = c10::make_scope_exit([&] { is_inside_op_ = false; });
  step.operand = number_of(operand);
  step.grad_mode = at::GradMode::is_enabled();
  if (step.grad_mode) probe(operand);
  at::Tensor result = run();
  step.result = name(result);
  const auto& sharding = Traced::of(result)->part().sharding;
  conversions_ += (sharding ? sharding->to_string() : "local") + "\n";
  tape_.steps.emplace_back(std::move(step));
  probe(result);
  return result;
}

Stack Taping::record(const Call& call, const std::function<Stack()>& run) {
  if (is_inside_op_ || call.facts.in_backward()) return run();
  is_inside_op_ = true;
  const auto leave = c10::make_scope_exit([&] { is_inside_op_ = false; });

  const LibraryArguments split(call, false);
  const runtime::Mode mode = runtime::Mode::current();
  Tape::Op op{
      .call = std::make_shared<runtime::OperatorCall>(call.op, split.arguments, split.written),
      .numbers = split.numbers,
      .grad_mode = mode.grad,
      .autocast_dtype = mode.autocast_dtype};
  for (const at::Tensor& tensor : split.tensors) {
    op.operands.push_back(number_of(tensor));
    if (mode.grad) probe(tensor);
  }
  const uint64_t first = at::sequence_number::peek();
  Stack stack = run();
  // A write to a view also makes that view's history anew, which is no part of its base's.
  if (split.written.empty()) made_.emplace_back(first, at::sequence_number::peek());

  Tensors results;
  for (const c10::IValue& value : stack)
    runtime::for_each_tensor(value, [&](const at::Tensor& x) { results.push_back(x); });
  if (results.empty() && split.written.empty()) return stack;
  for (const at::Tensor& result : results) op.results.push_back(name(result));
  tape_.steps.emplace_back(std::move(op));
  for (const size_t i : split.written) results.push_back(split.tensors[i]);
  for (const at::Tensor& result : results) {
    if (mode.grad) probe(result);
  }
  return stack;
}

std::string Taping::global_text(const Tensors& inputs, const Tensors& results) {
  const auto is_global = [](const at::Tensor& x) { return Traced::of(x)->is_global(); };
  if (conversions_.empty() && std::ranges::none_of(inputs, is_global)) return {};

  bool is_complete = true;
  const auto name_of = [&](int number) {
    is_complete &= number >= 0;
    return "%" + std::to_string(number);
  };
  std::string text = conversions_;
  for (const at::Tensor& input : inputs) text += type_text(input);
  for (const at::Tensor& result : results) text += name_of(number_of(result));
  for (const Tape::Step& step : tape_.steps) {
    text += std::visit(ir::Overloaded{
                           [&](const Tape::Op& op) {
                             std::vector<std::string> operands;
                             std::vector<std::string> numbers;
                             for (const int operand : op.operands)
                               operands.push_back(name_of(operand));
                             for (const Expr e : op.numbers) numbers.push_back(to_string(e));
                             return op.call->print(operands, numbers) + c10::str(op.autocast_dtype);
                           },
                           [&](const Tape::Conversion& op) {
                             return name_of(op.operand) + to_string(op.numbers);
                           },
                           [&](const Tape::Detach& op) { return name_of(op.source); },
                           [](const Tape::Constant& op) {
                             return std::string(static_cast<const char*>(op.value.const_data_ptr()),
                                                op.value.nbytes());
                           },
                           [](const auto&) { return std::string(); }},
                       step) +
            "\n";
  }
  return is_complete ? text : std::string();
}

std::optional<size_t> Taping::maker_of(const torch::autograd::Node& node) const {
  const auto it = std::ranges::upper_bound(made_, node.sequence_nr(), {},
                                           [](const auto& span) { return span.second; });
  if (it == made_.end() || it->first > node.sequence_nr()) return std::nullopt;
  return it - made_.begin();
}

Tape Taping::finish(const Marks& marks, const std::function<bool(size_t)>& is_written) {
  Tape tape{.tensors = tape_.tensors, .is_playable = tape_.is_playable};
  auto probe = probes_.begin();
  for (size_t i = 0; i <= tape_.steps.size(); ++i) {
    for (; probe != probes_.end() && probe->before_step == i; ++probe) {
      // An edge may be a stage's entrance and another's exit, but never both for one.
      for (auto [it, end] = marks.equal_range(probe->edge); it != end; ++it) {
        Tape::Mark mark = it->second;
        mark.tensor = probe->tensor;
        mark.of_base = probe->of_base;
        tape.steps.emplace_back(mark);
      }
    }
    if (i == tape_.steps.size()) break;
    if (auto* input = std::get_if<Tape::Input>(&tape_.steps[i]))
      input->is_written = is_written(input->index);
    tape.steps.push_back(std::move(tape_.steps[i]));
  }
  return tape;
}

}  // namespace pliant::capture
