#include "runtime/tape.h"

#include "runtime/exchange.h"
#include "runtime/generator.h"
#include "runtime/sharding.h"
#include "runtime/tensors.h"

namespace pliant::runtime {
namespace {

void require_support(bool condition) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      condition,
      "pliant: create_graph=True cannot follow this compiled function's "
      "history. Call the original function where you need higher derivatives.");
}

class Autocast {
 public:
  explicit Autocast(at::ScalarType dtype) {
    at::autocast::set_autocast_enabled(at::kCPU, dtype != at::ScalarType::Undefined);
    if (dtype != at::ScalarType::Undefined) at::autocast::set_autocast_dtype(at::kCPU, dtype);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {  // NOLINT(bugprone-exception-escape): the CPU has autocast
    at::autocast::set_autocast_enabled(at::kCPU, was_enabled_);
    at::autocast::set_autocast_dtype(at::kCPU, dtype_);
  }

 private:
  bool was_enabled_ = at::autocast::is_autocast_enabled(at::kCPU);
  at::ScalarType dtype_ = at::autocast::get_autocast_dtype(at::kCPU);
};

struct Player {
  const Tape::Call& call;
  size_t stage;
  const std::vector<Edge>& real_exits;
  Tensors tensors;
  std::vector<Edge> entrances;
  std::vector<Edge> exits;

  [[nodiscard]] const at::Tensor& get(int id) const {
    require_support(id >= 0 && tensors[id].defined());
    return tensors[id];
  }

  void operator()(const Tape::Input& step) {
    const at::Tensor& input = call.inputs[step.index];
    if (is_wrapper(input)) {
      tensors[step.result] = input.detach();
      return;
    }
    const bool copies = step.is_written || input.is_inference();
    tensors[step.result] = copies ? input.clone() : alias_of(input);
  }

  void operator()(const Tape::Constant& step) { tensors[step.result] = step.value.clone(); }
  void operator()(const Tape::Detach& step) {
    tensors[step.result] = get(step.source).variable_data();
  }

  void operator()(const Tape::Op& step) {
    Tensors operands;
    for (const int id : step.operands) operands.push_back(get(id));
    Dims numbers;
    for (const ir::Expr e : step.numbers) numbers.push_back(call.evaluate(e));
    torch::jit::Stack stack = step.call->arguments(operands, numbers);
    const at::AutoGradMode mode(step.grad_mode);
    const Autocast autocast(step.autocast_dtype);
    step.call->op().callBoxed(stack);
    Tensors results;
    for (const c10::IValue& value : stack)
      for_each_tensor(value, [&](const at::Tensor& x) { results.push_back(x); });
    require_support(results.size() == step.results.size());
    for (size_t i = 0; i < results.size(); ++i) tensors[step.results[i]] = results[i];
  }

  void operator()(const Tape::Conversion& step) {
    Dims numbers;
    for (const ir::Expr e : step.numbers) numbers.push_back(call.evaluate(e));
    const at::AutoGradMode mode(step.grad_mode);
    tensors[step.result] = step.function(get(step.operand), numbers);
  }

  void operator()(const Tape::Mark& step) {
    if (step.stage != stage) return;
    const at::Tensor& shown = get(step.tensor);
    const at::Tensor tensor = step.of_base && shown.is_view() ? at::Tensor(shown._base()) : shown;
    if (step.is_exit) {
      Edge& exit = exits[step.position];
      if (!exit.is_valid()) exit = passage(real_exits[step.position], real_exits[step.position]);
      torch::autograd::impl::set_gradient_edge(tensor, exit);
    } else if (!entrances[step.position].is_valid()) {
      entrances[step.position] = torch::autograd::impl::gradient_edge(tensor);
    }
  }
};

}  // namespace

Tensors Tape::differentiate(const Call& call, size_t stage, const Tensors& tangents,
                            const std::vector<Edge>& exits) const {
  Player player{call,
                stage,
                exits,
                Tensors(tensors),
                std::vector<Edge>(tangents.size()),
                std::vector<Edge>(exits.size())};
  {
    require_support(is_playable);
    const GeneratorRollback generator;
    const exchange::Replay replay(call.received);
    if (call.generator_state.defined()) set_generator_state(call.generator_state);
    const auto last = std::find_if(steps.rbegin(), steps.rend(), [&](const Step& step) {
      return std::holds_alternative<Mark>(step) && std::get<Mark>(step).stage == stage;
    });
    for (const Step& step : std::span(steps.begin(), last.base())) std::visit(player, step);
  }
  std::vector<Edge> roots;
  Tensors present;
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (!tangents[i].defined()) continue;
    require_support(player.entrances[i].is_valid());
    roots.push_back(player.entrances[i]);
    present.push_back(tangents[i]);
  }
  require_support(std::ranges::all_of(player.exits, &Edge::is_valid));
  return run_between(roots, present, player.exits, at::GradMode::is_enabled());
}

}  // namespace pliant::runtime
