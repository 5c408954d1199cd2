#include "runtime/backward.h"

#include <torch/csrc/autograd/anomaly_mode.h>

#include "aten/devices.h"
#include "runtime/autograd/answers.h"
#include "runtime/autograd/stage_tape.h"
#include "transaction/communicator.h"

namespace pliant::runtime {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// The version that a tensor had when eager would have saved it.
class SavedVersion {
 public:
  explicit SavedVersion(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        type_(tensor.scalar_type()),
        expected_(current()) {}

  void check() const {
    TORCH_CHECK(current() == expected_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a ",
                type_, " tensor is at version ", current(), "; expected version ", expected_,
                " instead.");
  }

 private:
  [[nodiscard]] uint32_t current() const {
    return counter_.enabled() ? counter_.current_version() : 0;
  }

  c10::VariableVersion counter_;
  at::ScalarType type_;
  uint32_t expected_;
};

bool has_same_data(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && a.is_alias_of(b) && a.dtype() == b.dtype() &&
         a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

/// Whether a device's autocast would cast an operand of eager's backward.
bool is_autocast(const ir::Graph& graph, ir::Device device) {
  const auto [is_on, lower] = aten::autocast_of(device);
  return is_on && std::ranges::any_of(graph.nodes, [&, lower = lower](const ir::Node& node) {
           if (is_product(node)) {
             const ir::Value& result = graph[node.results[0]];
             return result.device == device && result.dtype != lower &&
                    result.dtype != ir::DType::F64;
           }
           if (!node.is<ir::Library>() || communicates(node)) return false;
           const auto* op = callee_of(node)->template as<ir::Operator>();
           return op == nullptr || aten::has_autocast_kernel(aten::find_operator(*op), device);
         });
}

/// Whether this thread's state makes the ops of eager's backward do more than compute.
bool changes_ops(const ir::Graph& graph) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  return at::GradMode::is_enabled() || c10::InferenceMode::is_enabled() ||
         torch::autograd::AnomalyMode::is_enabled() ||
         !(keys.included_ - c10::default_included_set).empty() ||
         is_autocast(graph, ir::Device::Cpu) || is_autocast(graph, ir::Device::Gpu);
}

/// Whether the gradient on an edge is to have its tensor's dtype, as a plan's has.
bool has_usual_dtype(const Edge& edge) {
  if (!edge.is_valid()) return true;
  const torch::autograd::InputMetadata& takes = edge.function->input_metadata(edge.input_nr);
  return takes.grad_dtype() == takes.dtype().toScalarType();
}

/// The tangents as a plan takes them: plain tensors, and the local shards of sharded ones that are
/// spread as their gradient inputs expect. Nothing if there is any other.
std::optional<Tensors> plain_tangents(const BackwardStage& stage, Tensors tangents) {
  bool fit = true;
  for (size_t i = 0; i < tangents.size(); ++i) {
    at::Tensor& tangent = tangents[i];
    if (!tangent.defined()) continue;
    const auto& grad_input = stage.grad_inputs[i];
    if (grad_input && grad_input->sharding) {
      tangent = grad_input->sharding->local_of(tangent);
    } else if (aten::is_subclass(tangent)) {
      tangent = tangent.clone();  // which is a plain tensor if it only awaits a collective
    }
    fit &= tangent.defined() && aten::is_plain(tangent) && !aten::has_tangent(tangent);
  }
  return fit ? std::optional(std::move(tangents)) : std::nullopt;
}

at::Tensor sharded_gradient(const Link& exit, const Edge& edge, const at::Tensor& local) {
  const auto shape = edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
  const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
  Dims strides = aten::dense_strides(sizes, exit.order);
  if (exit.broadcast.empty()) return exit.sharding->wrap(local, sizes, strides);
  Dims local_strides(local.strides());
  for (const size_t d : exit.broadcast) strides[d] = local_strides[d] = 0;
  return exit.sharding->wrap(local.as_strided(local.sizes(), local_strides), sizes, strides);
}

/// `tensors` go in the order of the plan's inputs, and each lives only until its last use. Returns
/// false if the plan has premises, and one fails.
bool run_plan(const Executor& plan, Frame& frame, Tensors tensors, at::IntArrayRef numbers,
              bool has_premises = false) {
  std::vector<const at::Tensor*> inputs;
  for (const at::Tensor& tensor : tensors) inputs.push_back(&tensor);
  std::optional<Miss> miss = plan.enter(frame, inputs, numbers);
  frame.take_inputs();
  tensors.clear();
  if (!miss) miss = plan.run(frame, nullptr);
  if (miss && miss->error) std::rethrow_exception(miss->error);
  if (miss && has_premises && miss->check != nullptr &&
      miss->check->kind == ir::Check::Kind::Branch)
    return false;
  TORCH_CHECK(!miss, "pliant: the backward met sizes that it was not captured for",
              miss->check != nullptr ? ": it needs " + miss->check->text : "");
  return true;
}

/// Replaces edges among the nodes that lie behind some tensors and were made from `first` on.
void redirect(const Tensors& tensors, uint64_t first, const std::unordered_map<Edge, Edge>& edges) {
  std::vector<NodePtr> pending;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) pending.push_back(tensor.grad_fn());
  }
  for (std::unordered_set<NodePtr> seen; !pending.empty();) {
    const NodePtr node = std::move(pending.back());
    pending.pop_back();
    if (!node || node->sequence_nr() < first || !seen.insert(node).second) continue;
    for (Edge& edge : node->next_edges()) {
      if (const auto it = edges.find(edge); it != edges.end()) {
        edge = it->second;
      } else {
        pending.push_back(edge.function);
      }
    }
  }
}

struct ThroughHook final : torch::autograd::FunctionPreHook {
  ThroughHook(NodePtr hook, size_t position) : hook(std::move(hook)), position(position) {}
  Tensors operator()(const Tensors& gradients) override {
    Tensors changed = gradients;
    if (changed[position].defined()) changed[position] = (*hook)({changed[position]})[0];
    return changed;
  }
  NodePtr hook;
  size_t position;
};

}  // namespace

/// Makes eager's nodes for a stage, from what its own node has kept.
struct Backward::Rebuilder {
  Rebuilder(const Backward& backward, size_t stage)
      : subgraph(backward.subgraphs_[backward.stages_[stage].index]),
        player(backward.tape_.stages[stage], backward.interface_.given) {
    ir::Graph graph = recompute_saved(subgraph, recomputed);
    if (!recomputed.empty())
      compiled.emplace(std::move(graph), backward.interface_, backward.backends_,
                       backward.options_);
  }

  /// `kept` are those that eager's forward has too, and then the lent ones.
  [[nodiscard]] std::vector<Edge> rebuild(
      TapePlayer::Forward forward, const Tensors& kept, std::span<const Edge> exits,
      const at::impl::SavedTensorDefaultHooksTLS& hooks = {}) const {
    const DefaultState state;
    for (const ir::ValueId id : subgraph.saved) forward.values[id];
    auto tensor = kept.begin();
    for (const auto* list : {&subgraph.kept, &subgraph.lent}) {
      for (const passes::Kept& each : *list) {
        if (subgraph.is_eagers(each)) forward.values[each.value] = *tensor++;
      }
    }
    if (compiled) {
      Frame frame;
      run_plan(compiled->executor, frame, kept, forward.symbols);
      for (size_t i = 0; i < recomputed.size(); ++i)
        forward.values[recomputed[i]] = compiled->executor.output(frame, i);
    }
    at::SavedTensorDefaultHooks::set_tls_state(hooks);
    return player.play(forward, exits);
  }

  const passes::BackwardGraph& subgraph;
  TapePlayer player;
  std::vector<ir::ValueId> recomputed;
  std::optional<CompiledGraph> compiled;
};

class Backward::Node final : public torch::autograd::Node {
 public:
  Node(std::shared_ptr<const Backward> backward, size_t stage, Inputs inputs,
       const Forward& forward)
      : backward_(std::move(backward)),
        stage_(stage),
        subgraph_(backward_->subgraphs_[backward_->stages_[stage].index]),
        numbers_(forward.numbers) {
    // An alias shares the version counter, and makes no cycle when an output is kept.
    const auto alias_of = [&](const passes::Kept& kept) {
      return kept.is_input ? aten::alias_of(*inputs[kept.index])
                           : aten::alias_of(forward.output(kept.index));
    };
    for (const passes::Kept& lent : subgraph_.lent) {
      lent_.push_back(alias_of(lent));
      lent_versions_.emplace_back(lent_.back());
    }
    for (const passes::Kept& kept : subgraph_.kept) {
      kept_.push_back(alias_of(kept));
      versions_.emplace_back(kept_.back());
      if (kept.is_input) inputs_.emplace_back(inputs[kept.index]->getIntrusivePtr());
    }
    for (const passes::Kept& kept : subgraph_.watched)
      kept.is_input ? versions_.emplace_back(*inputs[kept.index])
                    : versions_.emplace_back(forward.output(kept.index));
  }

  /// A gradient for this gradient input should go through that node first.
  void add_hook(size_t grad_input, const NodePtr& hook) { hooks_.emplace_back(grad_input, hook); }

  [[nodiscard]] std::string name() const override { return "PliantBackward"; }
  void will_release_variables() override { is_last_run_ = true; }
  void release_variables() override {
    const std::lock_guard lock(mutex_);
    kept_.clear();
    lent_.clear();
    // A backward that saves nothing may be run again, as in eager.
    is_released_ = !subgraph_.kept.empty() || !subgraph_.saved.empty();
  }

 private:
  Tensors apply(Tensors&& tangents) override {
    if (std::ranges::none_of(tangents, &at::Tensor::defined)) return Tensors(num_outputs());
    // A rank that fell back runs eager's backward, outside any call. So nothing may be merged here.
    transaction::communicator->enter_call(0);
    const auto leave = c10::make_scope_exit([] { transaction::communicator->leave_call(); });
    transaction::communicator->begin_last_attempt();
    const BackwardStage& stage = backward_->stages_[stage_];
    Tensors kept = take_kept();
    TapePlayer::Forward forward{.symbols = *numbers_, .swapped = swapped_inputs(kept)};
    std::optional<Tensors> plain =
        can_use_plan(forward) ? plain_tangents(stage, tangents) : std::nullopt;
    const Tensors eagers = !plain || subgraph_.has_premises ? eagers_part(kept) : Tensors();
    if (!plain) return run_eagers_nodes(tangents, std::move(forward), eagers);

    if (!subgraph_.has_premises) tangents.clear();
    std::ranges::move(kept, std::back_inserter(*plain));
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    std::optional<Tensors> found =
        backward_->run(stage.index, std::move(*plain), *numbers_, wanted);
    if (!found) return run_eagers_nodes(tangents, std::move(forward), eagers);
    Tensors gradients = std::move(*found);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (stage.exits[i].sharding && gradients[i].defined())
        gradients[i] = sharded_gradient(stage.exits[i], next_edge(i), gradients[i]);
    }
    return gradients;
  }

  Tensors take_kept() {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!is_released_ && kept_.size() == subgraph_.kept.size(),
                torch::autograd::ERR_BACKWARD_TWICE);
    for (const SavedVersion& version : versions_) version.check();
    return is_last_run_ ? std::exchange(kept_, {}) : kept_;
  }

  /// What a Rebuilder takes.
  Tensors eagers_part(const Tensors& kept) {
    Tensors part;
    for (size_t i = 0; i < kept.size(); ++i) {
      if (subgraph_.is_eagers(subgraph_.kept[i])) part.push_back(kept[i]);
    }
    const std::lock_guard lock(mutex_);
    std::ranges::copy(lent_, std::back_inserter(part));
    return part;
  }

  /// An assignment to `.data` does not count in the version.
  [[nodiscard]] std::unordered_map<ir::ValueId, at::Tensor> swapped_inputs(
      const Tensors& kept) const {
    std::unordered_map<ir::ValueId, at::Tensor> swapped;
    auto input = inputs_.begin();
    for (size_t i = 0; i < kept.size(); ++i) {
      if (!subgraph_.kept[i].is_input) continue;
      const at::Tensor now((input++)->lock());
      if (now.defined() && !has_same_data(now, kept[i]))
        swapped[subgraph_.kept[i].value] = now.variable_data();
    }
    return swapped;
  }

  [[nodiscard]] bool can_use_plan(const TapePlayer::Forward& forward) const {
    return !changes_ops(subgraph_.graph) && forward.swapped.empty() &&
           std::ranges::all_of(next_edges(), has_usual_dtype);
  }

  Tensors run_eagers_nodes(const Tensors& tangents, TapePlayer::Forward forward,
                           const Tensors& kept) {
    for (const SavedVersion& version : lent_versions_) version.check();
    std::vector<Edge> exits;
    for (const Edge& edge : next_edges()) exits.push_back(edge.is_valid() ? exit_to(edge) : edge);
    const std::vector<Edge> grad_inputs =
        backward_->rebuilder(stage_).rebuild(std::move(forward), kept, exits);

    std::vector<Edge> roots;
    Tensors present;
    for (size_t i = 0; i < tangents.size(); ++i) {
      if (!tangents[i].defined() || !grad_inputs[i].is_valid()) continue;
      roots.push_back(grad_inputs[i]);
      present.push_back(tangents[i]);
    }
    std::vector<size_t> positions;
    std::vector<Edge> ends;
    for (size_t i = 0; i < exits.size(); ++i) {
      if (!task_should_compute_output(i)) continue;
      positions.push_back(i);
      ends.push_back(exits[i]);
    }
    Tensors gradients(exits.size());
    if (roots.empty()) return gradients;
    const uint64_t first = at::sequence_number::peek();
    Tensors found = run_between(roots, present, ends, at::GradMode::is_enabled());
    // A formula may use its op's result. The way back to that is through its hooks and this node.
    if (at::GradMode::is_enabled()) {
      redirect(found, first, own_edges(grad_inputs));
      // A derivative of a yet higher order comes to the new nodes by what that formula has saved.
      for (const auto& [grad_input, hook] : hooks_) {
        const Edge& edge = grad_inputs[grad_input];
        if (const NodePtr node = hook.lock(); node && edge.is_valid())
          edge.function->add_pre_hook(std::make_unique<ThroughHook>(node, edge.input_nr));
      }
    }
    for (size_t k = 0; k < found.size(); ++k) gradients[positions[k]] = std::move(found[k]);
    return gradients;
  }

  /// The engine skips nodes by their distance from the leaves, which a node takes from any edge
  /// that it has ever had. Whatever is built on this exit may come to lead to this node or a hook.
  Edge exit_to(const Edge& edge) {
    Edge exit = passage(edge, {getptr(), 0});
    for (const auto& [grad_input, hook] : hooks_) exit.function->set_next_edge(0, {hook.lock(), 0});
    exit.function->set_next_edge(0, edge);
    return exit;
  }

  std::unordered_map<Edge, Edge> own_edges(const std::vector<Edge>& grad_inputs) {
    std::unordered_map<Edge, Edge> edges;
    for (const auto& [grad_input, hook] : hooks_) {
      if (const NodePtr node = hook.lock()) edges.emplace(grad_inputs[grad_input], Edge(node, 0));
    }
    for (size_t i = 0; i < grad_inputs.size(); ++i)
      edges.emplace(grad_inputs[i], Edge(getptr(), i));
    edges.erase(Edge());
    return edges;
  }

  std::shared_ptr<const Backward> backward_;
  size_t stage_;
  const passes::BackwardGraph& subgraph_;
  std::shared_ptr<const std::vector<int64_t>> numbers_;
  Tensors kept_;
  std::vector<WeakTensor> inputs_;  // those of the kept tensors that are inputs
  std::vector<SavedVersion> versions_;
  Tensors lent_;
  std::vector<SavedVersion> lent_versions_;  // which matter only if those are read
  std::vector<std::pair<size_t, aten::WeakNodePtr>> hooks_;
  bool is_released_ = false;
  std::atomic<bool> is_last_run_ = false;
};

Backward::Backward(std::vector<passes::BackwardGraph> subgraphs, std::vector<BackwardStage> stages,
                   Tape tape, std::vector<ir::Expr> forward_symbols,
                   const backend::Backends& backends, CompileOptions options)
    : subgraphs_(std::move(subgraphs)),
      stages_(std::move(stages)),
      tape_(std::move(tape)),
      interface_{.given = std::move(forward_symbols), .conforms = true},
      backends_(backends),
      options_(std::move(options)),
      rebuilders_(stages_.size()) {
  // Now, while a failure can still become a fallback.
  for (size_t s = 0; s < stages_.size(); ++s) {
    if (stages_[s].is_made_by_forward) {
      std::ignore = rebuilder(s);
    } else if (!stages_[s].is_user_backward) {
      std::ignore = whole(stages_[s].index);
    }
  }
}

std::vector<ir::Expr> Backward::numbers() const {
  std::vector<ir::Expr> list = interface_.given;
  for (const BackwardStage& stage : stages_) {
    for (const auto& grad_input : stage.grad_inputs) {
      if (grad_input) std::ranges::copy(grad_input->sizes, std::back_inserter(list));
    }
  }
  return list;
}

std::vector<NodePtr> Backward::connect(Inputs inputs, const Forward& forward) const {
  const int64_t* size = forward.numbers->data() + interface_.given.size();
  std::vector<std::vector<Edge>> exits;
  for (const BackwardStage& stage : stages_) {
    std::vector<Edge>& edges = exits.emplace_back(stage.exits.size());
    for (size_t i = 0; i < edges.size(); ++i) {
      if (const Link& exit = stage.exits[i]; exit.kind == Link::Kind::Input)
        edges[i] = torch::autograd::impl::gradient_edge(*inputs[exit.index]);
    }
  }
  std::vector<NodePtr> nodes;
  for (const BackwardStage& stage : stages_) {
    std::vector<Edge>& edges = exits[nodes.size()];
    for (size_t i = 0; i < edges.size(); ++i) {
      if (const Link& exit = stage.exits[i]; exit.kind == Link::Kind::Stage)
        edges[i] = forward.edge_to(exit, nodes[exit.index]);
    }
    NodePtr node;
    if (stage.is_user_backward) {
      node = aten::make_node<UserBackward>();
    } else if (stage.is_made_by_forward) {
      edges = eagers_nodes(nodes.size(), inputs, forward, std::move(edges));
      node = junction();
    } else {
      node = aten::make_node<Node>(shared_from_this(), nodes.size(), inputs, forward);
    }
    if (auto* hooked = stage.is_hook ? dynamic_cast<Node*>(edges[0].function.get()) : nullptr)
      hooked->add_hook(edges[0].input_nr, node);
    node->set_next_edges(std::move(edges));
    for (const auto& grad_input : stage.grad_inputs) {
      if (!grad_input) {
        node->add_input_metadata(torch::autograd::Node::undefined_input());
        continue;
      }
      const at::IntArrayRef sizes(size, grad_input->sizes.size());
      size += sizes.size();
      const at::ScalarType type = aten::to_torch(grad_input->dtype);
      node->add_input_metadata(at::device(grad_input->device).dtype(type),
                               c10::fromIntArrayRefKnownNonNegative(sizes),
                               grad_input->sharding != nullptr, false, type);
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

std::vector<Edge> Backward::eagers_nodes(size_t stage, Inputs inputs, const Forward& forward,
                                         std::vector<Edge> exits) const {
  TapePlayer::Forward run{.symbols = *forward.numbers};
  Tensors kept;
  for (const auto [is_input, index, value] : subgraphs_[stages_[stage].index].kept) {
    kept.push_back(is_input ? *inputs[index] : forward.output(index));
    if (is_input) run.originals[value] = kept.back();
  }
  for (Edge& exit : exits) {
    if (exit.is_valid()) exit = passage(exit, exit);
  }
  return rebuilder(stage).rebuild(  // with a copy of the hooks, since it may set others
      std::move(run), kept, exits,
      at::impl::SavedTensorDefaultHooksTLS(at::SavedTensorDefaultHooks::get_tls_state()));
}

const CompiledGraph& Backward::whole(size_t subgraph) const {
  return variant(subgraph, std::vector(subgraphs_[subgraph].tangents.size(), true),
                 std::vector(subgraphs_[subgraph].gradients.size(), true))
      .compiled;
}

const Backward::Variant& Backward::variant(size_t subgraph, const std::vector<bool>& present,
                                           const std::vector<bool>& wanted) const {
  const std::lock_guard lock(mutex_);
  return variants_
      .try_emplace({subgraph, present, wanted}, subgraphs_[subgraph], present, wanted, *this)
      .first->second;
}

const Backward::Rebuilder& Backward::rebuilder(size_t stage) const {
  const std::lock_guard lock(mutex_);
  if (!rebuilders_[stage]) rebuilders_[stage] = std::make_shared<const Rebuilder>(*this, stage);
  return *rebuilders_[stage];
}

std::optional<Tensors> Backward::run(size_t subgraph, Tensors tensors, at::IntArrayRef numbers,
                                     const std::vector<bool>& wanted) const {
  std::vector<bool> present(subgraphs_[subgraph].tangents.size());
  for (size_t i = 0; i < present.size(); ++i) present[i] = tensors[i].defined();
  const auto& [yields, compiled] = variant(subgraph, present, wanted);
  Frame frame;
  if (!run_plan(compiled.executor, frame, std::move(tensors), numbers,
                subgraphs_[subgraph].has_premises))
    return std::nullopt;
  Tensors gradients(yields.size());
  for (size_t i = 0, next = 0; i < yields.size(); ++i) {
    if (yields[i]) gradients[i] = compiled.executor.output(frame, next++);
  }
  return gradients;
}

}  // namespace pliant::runtime
