#include "capture/autograd/taping.h"

#include "aten/arguments.h"
#include "aten/operator_call.h"
#include "capture/autograd/derivative.h"
#include "runtime/autograd/stage_tape.h"

namespace pliant::capture {

using runtime::TapedOp;
using torch::autograd::Node;
using Kind = TapedOp::Kind;

namespace {

at::Tensor local_of(const at::Tensor& traced) {
  const Traced& impl = *Traced::of(traced);
  return impl.is_sharded() ? impl.shard().local : traced;
}

ir::ValueId value_of(const at::Tensor& traced) {
  return Traced::of(local_of(traced))->window().memory->contents.id;
}

/// The tensor to which a write gives a new history.
at::Tensor base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
}

bool sends(const c10::OperatorHandle& op) {
  return aten::is_collective(op) && !op.schema().name().ends_with("::wait_tensor");
}

Kind kind_of(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::inplace_view)) return Kind::Reshaping;
  if (op.schema().name() == "aten::matmul") return Kind::Product;
  return has_one_kernel(op) ? Kind::Answered : Kind::Run;
}

bool has_custom_derivative(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  return !schema.name().starts_with("aten::") && !schema.name().starts_with("pliant::") &&
         !aten::is_collective(op) && !schema.hasAnyAliasInfo();
}

/// Why a custom operator's node cannot be made again without running it, or nothing. `nodes` are
/// those that its call has added to the graph.
std::string custom_refusal(const c10::OperatorHandle& op, std::span<const ir::Node> nodes,
                           const Tensors& results) {
  const std::string& name = op.schema().name();
  const bool is_on_cpu = std::ranges::all_of(results, &at::Tensor::is_cpu);
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::Autograd) &&
      !op.hasKernelForDispatchKey(is_on_cpu ? c10::DispatchKey::AutogradCPU
                                            : c10::DispatchKey::AutogradCUDA))
    return "it needs the gradient of " + name + ", which has no autograd registered";
  std::unordered_set<ir::ValueId> own;
  for (const ir::Node& node : nodes) {
    if (!node.is<ir::Library>()) continue;
    const auto* call = callee_of(node)->as<ir::Operator>();
    if (call != nullptr && aten::find_operator(*call) == op && own.empty()) {
      own.insert(node.results.begin(), node.results.end());
    } else if (draws_random_numbers(node) || communicates(node)) {
      return "the autograd kernel of " + name + " has effects of its own";
    }
  }
  const auto is_own = [&](const at::Tensor& x) { return own.contains(value_of(x)); };
  return std::ranges::all_of(results, is_own)
             ? ""
             : "the autograd kernel of " + name + " computes a result itself";
}

}  // namespace

bool has_one_kernel(const c10::OperatorHandle& op) {
  // These only work out the sizes for another overload.
  const c10::FunctionSchema& schema = op.schema();
  return !aten::decomposes(op) ||
         (schema.name().find("upsample_") != std::string::npos && schema.overload_name() == "vec");
}

bool needs_own_node(const OpCall& call) {
  return has_custom_derivative(call.op) || call.named("sparse") == c10::IValue(true) ||
         call.named("sparse_grad") == c10::IValue(true);
}

/// An op that may turn out to make a node. Its operands are described before it changes them.
class Taping::Draft {
 public:
  Draft(Taping& taping, Tensors operands, std::vector<size_t> written, std::vector<Expr> numbers)
      : taping_(taping), operands_(std::move(operands)), written_(std::move(written)) {
    op.numbers = std::move(numbers);
    for (const at::Tensor& operand : operands_) {
      const int history = taping_.history_of(operand);
      op.tensors[add(operand)].history = history;
    }
    for (const size_t i : written_) {
      TapedOp::Tensor& target = op.tensors[i];
      target.is_written = true;
      target.is_input = false;
      if (!operands_[i].is_view()) continue;
      const at::Tensor base = base_of(operands_[i]);
      target.base = add(Traced::of(local_of(base))->window());
      target.history = taping_.history_of(base);
    }
    first_node_ = at::sequence_number::peek();
  }

  /// Notes the histories that the op has given. Returns whether it has made any node itself.
  bool finish(const Tensors& results) {
    for (const size_t i : written_) {
      op.tensors[i].value = value_of(operands_[i]);
      op.tensors[i].history_after = new_history(base_of(operands_[i]));
    }
    for (const at::Tensor& result : results)
      op.results.push_back(position_of(result) ? TapedOp::kNoHistory : new_history(result));
    return !nodes_.empty();
  }

  void answer(const c10::OperatorHandle& called, const Stack& results) {
    op.answers.push_back({called, aten::arrange_results(results, [&](const at::Tensor& result) {
                            const std::optional<size_t> position = position_of(result);
                            return position ? *position : add(result);
                          })});
  }

  void commit(Maker maker) {
    maker.op = std::make_shared<const TapedOp>(std::move(op));
    maker.memories = std::move(memories_);
    for (const uint64_t node : nodes_) taping_.makers_.emplace(node, maker);
  }

  TapedOp op;

 private:
  [[nodiscard]] std::optional<size_t> position_of(const at::Tensor& result) const {
    const auto it =
        std::ranges::find_if(written_, [&](size_t i) { return operands_[i].is_same(result); });
    return it != written_.end() ? std::optional(*it) : std::nullopt;
  }

  int new_history(const at::Tensor& tensor) {
    if (!tensor.requires_grad() || tensor.is_inference() || !tensor.grad_fn())
      return TapedOp::kNoHistory;
    const uint64_t node = tensor.grad_fn()->sequence_nr();
    if (node < first_node_ || taping_.makers_.contains(node)) return TapedOp::kNoHistory;
    nodes_.insert(node);
    return taping_.history_of(tensor);
  }

  TapedOp::Geometry add(const Sizes& sizes, const ir::Affine& layout) {
    const TapedOp::Geometry geometry{op.numbers.size(), sizes.size()};
    op.numbers.insert(op.numbers.end(), sizes.begin(), sizes.end());
    op.numbers.insert(op.numbers.end(), layout.strides.begin(), layout.strides.end());
    op.numbers.push_back(layout.offset);
    return geometry;
  }
  TapedOp::Geometry add(const Window& window) { return add(window.sizes, window.layout); }

  size_t add(const at::Tensor& tensor) {
    const Traced& traced = *Traced::of(tensor);
    const Window& window = Traced::of(local_of(tensor))->window();
    const Val first{window.memory->contents.builder, window.memory->first};
    memories_.push_back(window.memory);
    traced.recorder()->inputs().note_may_be_saved(tensor);
    op.tensors.push_back(
        {.value = value_of(tensor),
         .dtype = tensor.scalar_type(),
         .device = tensor.device(),
         .memory = add(first.sizes(), first.builder->layout(first)),
         .own = add(window),
         .is_input = !traced.is_sharded() && traced.input >= 0 && !traced.is_rebound(),
         .sharding = traced.shard().sharding,
         .global = traced.is_sharded() ? add(traced.window()) : TapedOp::Geometry()});
    return op.tensors.size() - 1;
  }

  Taping& taping_;
  Tensors operands_;
  std::vector<size_t> written_;
  std::vector<std::shared_ptr<const Memory>> memories_;
  uint64_t first_node_ = 0;
  std::set<uint64_t> nodes_;
};

int Taping::number_of(const Edge& edge) {
  const uint64_t node = edge.function->sequence_nr();
  const auto [it, is_new] = histories_.try_emplace({node, edge.function.get(), edge.input_nr},
                                                   static_cast<int>(nodes_.size()));
  if (is_new) nodes_.push_back(node);
  return it->second;
}

// A view whose base was written makes its history anew here, by calling ops.
int Taping::history_of(const at::Tensor& traced) {
  if (!traced.requires_grad() || traced.is_inference()) return TapedOp::kNoHistory;
  const Edge edge = torch::autograd::impl::gradient_edge(traced);
  if (!edge.is_valid()) return TapedOp::kNoHistory;  // a view that was made under no_grad
  const int history = number_of(edge);
  if (const Traced& impl = *Traced::of(traced); impl.is_sharded())
    shardings_.emplace(history, impl.shard().sharding);
  return history;
}

std::shared_ptr<const Sharding> Taping::sharding_at(const Edge& edge) const {
  const auto history =
      histories_.find({edge.function->sequence_nr(), edge.function.get(), edge.input_nr});
  const auto it = history != histories_.end() ? shardings_.find(history->second) : shardings_.end();
  return it != shardings_.end() ? it->second : nullptr;
}

void Taping::when_op_returns(std::function<void(const Stack&)> action) {
  calls_.back().on_return = std::move(action);
}

void Taping::note_saved(const at::Tensor& traced) {
  if (traced.defined() && Traced::of(traced) != nullptr) note_saved(value_of(traced));
}

std::vector<ir::ValueId> Taping::take_saved(size_t count) {
  const std::set<ir::ValueId> all = std::exchange(saved_, {});
  return {all.begin(), all.lower_bound(static_cast<ir::ValueId>(count))};
}

Stack Taping::record(const OpCall& call, const std::function<Stack()>& run) {
  const bool is_programs = calls_.empty() && !call.facts.in_backward();
  const Tensors operands = aten::tensors_in(call.arguments());
  if (call.facts.traces_backward()) {
    for (const at::Tensor& operand : operands) note_saved(operand);
  }
  calls_.emplace_back();
  const auto leave = c10::make_scope_exit([&] { calls_.pop_back(); });

  const bool is_differentiable =
      !call.facts.traces_backward() && std::ranges::any_of(operands, needs_gradient);
  std::optional<LibraryArguments> split;
  if (is_programs || is_differentiable) split.emplace(call, false);
  std::optional<Draft> draft;
  if (is_differentiable) draft.emplace(*this, split->tensors, split->op.written, split->numbers);
  const size_t first_node = call.builder.graph().nodes.size();

  Stack results = run();
  if (const auto action = std::exchange(calls_.back().on_return, nullptr)) action(results);
  if (is_programs) distribution_.add_op(*split, results);
  if (draft && draft->finish(aten::tensors_in(results))) {
    TapedOp& op = draft->op;
    op.kind = kind_of(call.op);
    op.call = split->op;
    // Before a write, autograd copies what it has to save of the target.
    for (const auto& [inner, result] : calls_.back().inner) {
      if (!split->op.written.empty() && !sends(inner)) draft->answer(inner, {result});
    }
    if (op.kind == Kind::Answered) draft->answer(call.op, results);
    Maker maker{.is_custom = needs_own_node(call)};
    if (has_custom_derivative(call.op))
      maker.refusal =
          custom_refusal(call.op, std::span(call.builder.graph().nodes).subspan(first_node),
                         aten::tensors_in(results));
    draft->commit(std::move(maker));
  }

  if (calls_.size() > 1) {
    auto& outer = calls_[calls_.size() - 2].inner;
    if (sends(call.op) || call.op.schema().name() == "aten::clone") {
      outer.emplace_back(call.op, results[0].toTensor());
    } else {
      std::ranges::copy_if(calls_.back().inner, std::back_inserter(outer),
                           [](const auto& inner) { return sends(inner.first); });
    }
  }
  return results;
}

at::Tensor Taping::record(const at::Tensor& operand, runtime::Tape::Conversion step,
                          bool in_backward, const std::function<at::Tensor()>& run) {
  if (is_inside_op() || in_backward) return run();
  calls_.emplace_back();
  const auto leave = c10::make_scope_exit([&] { calls_.pop_back(); });
  Draft draft(*this, {operand}, {}, step.numbers);
  at::Tensor result = run();
  distribution_.add_conversion(operand, step.numbers, result);
  if (!draft.finish({result})) return result;
  draft.op.kind = Kind::Run;
  draft.op.conversion = std::move(step);
  for (const auto& [inner, received] : calls_.back().inner) {
    if (sends(inner)) draft.answer(inner, {received});
  }
  draft.commit({});
  return result;
}

/// A saved tensor shows any later write that did not count in its version, as those to the gates of
/// an LSTM and to running statistics do not. A custom operator may compute what it saves.
std::shared_ptr<const TapedOp> Taping::Maker::as_saved() const {
  const auto final_value = [](const auto& memory) { return memory->contents.id; };
  if (is_custom ||
      std::ranges::equal(op->tensors, memories, {}, &TapedOp::Tensor::value, final_value))
    return op;
  TapedOp saved = *op;
  for (size_t i = 0; i < memories.size(); ++i) saved.tensors[i].value = final_value(memories[i]);
  return std::make_shared<const TapedOp>(std::move(saved));
}

const Taping::Maker* Taping::maker_of(const Node& node) const {
  const auto it = makers_.find(node.sequence_nr());
  return it != makers_.end() ? &it->second : nullptr;
}

bool Taping::is_custom(const Node& node) const {
  const Maker* maker = maker_of(node);
  if (maker != nullptr && !maker->refusal.empty()) throw Refusal(maker->refusal);
  return maker != nullptr && maker->is_custom;
}

std::vector<ir::ValueId> Taping::values_of(const Node& node) const {
  std::vector<ir::ValueId> values;
  for (const TapedOp::Tensor& tensor : maker_of(node)->op->tensors) values.push_back(tensor.value);
  return values;
}

std::shared_ptr<const runtime::StageTape> Taping::tape_of(std::span<Node* const> nodes,
                                                          std::span<const Edge> grad_inputs,
                                                          std::span<const Edge> exits) {
  runtime::StageTape tape;
  for (const Edge& edge : grad_inputs) tape.grad_inputs.push_back(number_of(edge));
  for (const Edge& edge : exits) tape.exits.push_back(number_of(edge));

  std::set<uint64_t> own;
  for (const Node* node : nodes) own.insert(node->sequence_nr());
  std::vector<int> used = tape.grad_inputs;
  std::unordered_set<int> made;
  std::unordered_set<const TapedOp*> seen;
  for (const uint64_t node : own) {
    const auto it = makers_.find(node);
    if (it == makers_.end() || !seen.insert(it->second.op.get()).second) continue;
    const TapedOp& op = *tape.ops.emplace_back(it->second.as_saved());
    made.insert(op.results.begin(), op.results.end());
    for (const TapedOp::Tensor& tensor : op.tensors) {
      made.insert(tensor.history_after);
      if (tensor.history != TapedOp::kNoHistory) used.push_back(tensor.history);
    }
  }
  tape.is_complete = std::ranges::all_of(
      used, [&](int history) { return made.contains(history) || !own.contains(nodes_[history]); });
  return std::make_shared<const runtime::StageTape>(std::move(tape));
}

}  // namespace pliant::capture
