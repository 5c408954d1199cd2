#include "capture/autograd/stages.h"

#include <bit>

#include "capture/autograd/autograd.h"

namespace pliant::capture {

using runtime::BackwardStage;
using runtime::Link;
using torch::autograd::Node;
using torch::autograd::impl::gradient_edge;

namespace {

BackwardStage::GradInput grad_input_of(Recorder& recorder, const Edge& edge) {
  const torch::autograd::InputMetadata& takes = edge.function->input_metadata(edge.input_nr);
  BackwardStage::GradInput grad_input{aten::from_torch(takes.dtype().toScalarType()).value(),
                                      takes.device()};
  for (const c10::SymInt& size : takes.shape_as_dim_vector())
    grad_input.sizes.push_back(recorder.expr_of(size));
  return grad_input;
}

/// The node inside the backward of a write to a view, which has the same edges but for the first.
Node* wrapped_by(Node& node) {
  auto* slices = dynamic_cast<torch::autograd::CopySlices*>(&node);
  return slices != nullptr ? slices->fn.get() : nullptr;
}

void redirect(Node& node, size_t i, const Edge& edge) {
  if (Node* inner = wrapped_by(node); inner != nullptr && i > 0) inner->next_edges()[i] = edge;
  node.next_edges()[i] = edge;
}

/// Sets of small numbers. Equal sets have one name, and most unions are of a set with itself.
class Sets {
 public:
  using Name = size_t;
  static constexpr Name kEmpty = 0;

  Sets() { name_of({}); }

  Name with(Name set, size_t member) {
    Bits bits = *sets_[set];
    bits.resize(std::max(bits.size(), member / 64 + 1));
    bits[member / 64] |= uint64_t{1} << (member % 64);
    return name_of(std::move(bits));
  }

  Name join(Name a, Name b) {
    if (a == b || a == kEmpty || b == kEmpty) return std::max(a, b);
    if (sets_[a]->size() < sets_[b]->size()) std::swap(a, b);
    Bits bits = *sets_[a];
    std::ranges::transform(*sets_[b], bits, bits.begin(), std::bit_or());
    return name_of(std::move(bits));
  }

  [[nodiscard]] int size(Name set) const { return sizes_[set]; }

 private:
  using Bits = std::vector<uint64_t>;

  Name name_of(Bits bits) {
    const auto [it, is_new] = names_.try_emplace(std::move(bits), sets_.size());
    if (!is_new) return it->second;
    sets_.push_back(&it->first);
    int& size = sizes_.emplace_back();
    for (const uint64_t word : it->first) size += std::popcount(word);
    return it->second;
  }

  std::map<Bits, Name> names_;
  std::vector<const Bits*> sets_;
  std::vector<int> sizes_;
};

}  // namespace

/// The user's own nodes are stages of their own. Two others are in one stage if the same roots and
/// the same such nodes lead to both. Then any backward that runs one runs the other, and the stages
/// form no cycle, since that set only grows along an edge.
class Stages::Cutter {
 public:
  Cutter(const Stages& stages, runtime::Trace& trace)
      : stages_(stages), recorder_(stages.recorder_), trace_(trace) {
    for (size_t i = 0; i < stages.user_backwards_.size(); ++i)
      user_backward_of_[stages.user_backwards_[i].node.get()] = i;
  }

  std::vector<Link> run(const Tensors& roots) {
    std::vector<Edge> edges;
    for (const at::Tensor& root : roots) {
      edges.push_back(through_hook(gradient_edge(root)));
      Sets::Name& reach = vertices_[discover(edges.back().function)].reach;
      reach = sets_.with(reach, edges.size() - 1);
    }
    for (size_t followed = 0; followed < vertices_.size();) follow_edges(followed++);  // it grows
    group(spread_reach(roots.size()));

    std::vector<Link> links;
    for (size_t i = 0; i < roots.size(); ++i) {
      const Window& window = Traced::of(roots[i])->window();
      links.push_back(link_to(edges[i]));
      orders_.emplace(edges[i], ir::pointwise_order(window.sizes, {window.layout.strides}));
    }
    trace_.tape.stages.resize(parts_.size());
    for (size_t s = parts_.size(); s-- > 0;)
      trace_.stages[s].is_user_backward ? link_user_backward(s) : trace_subgraph(s);
    return links;
  }

 private:
  struct Vertex {
    runtime::NodePtr node;
    bool is_user_backward, is_custom;
    std::vector<size_t> next;
    int unvisited = 0;  // of the edges that lead here
    Sets::Name reach = Sets::kEmpty;
    size_t stage = 0;

    [[nodiscard]] bool is_users() const { return is_user_backward || is_custom; }
  };
  struct Piece {
    std::vector<Node*> nodes;
    std::vector<Edge> grad_inputs;
  };

  [[nodiscard]] Edge through_hook(const Edge& edge) const {
    const auto it = stages_.hooks_.find(edge);
    return it == stages_.hooks_.end() ? edge : Edge(stages_.user_backwards_[it->second].node, 0);
  }

  [[nodiscard]] Edge behind_hook(const Edge& edge) const {
    const bool is_hook = user_backward_of_.contains(edge.function.get()) &&
                         edge.function->num_outputs() == 1 &&
                         through_hook(edge.function->next_edge(0)) == edge;
    return is_hook ? edge.function->next_edge(0) : edge;
  }

  size_t discover(const runtime::NodePtr& node) {
    if (const auto it = vertex_of_.find(node.get()); it != vertex_of_.end()) return it->second;
    const bool is_user_backward = user_backward_of_.contains(node.get());
    const bool is_custom = !is_user_backward && recorder_.autograd().taping.is_custom(*node);
    const Node* inner = wrapped_by(*node);
    if (!is_user_backward && !is_custom &&
        aten::has_python_object(inner != nullptr ? *inner : *node))
      throw Refusal("the backward " + node->name() +
                    " is written in Python, and cannot be followed");
    vertices_.push_back({node, is_user_backward, is_custom});
    return vertex_of_[node.get()] = vertices_.size() - 1;
  }

  void follow_edges(size_t from) {
    Node& node = *vertices_[from].node;
    for (size_t i = 0; i < node.num_outputs(); ++i) {
      Edge edge = node.next_edge(i);
      if (!edge.is_valid() || stages_.inputs_.contains(edge)) continue;
      if (through_hook(edge).function.get() != &node) edge = through_hook(edge);
      // A leaf that was made inside the call, whose gradient nobody can see.
      if (edge.function->num_outputs() == 0) edge = {};
      redirect(node, i, edge);
      if (!edge.is_valid()) continue;
      const size_t to = discover(edge.function);
      vertices_[from].next.push_back(to);
      ++vertices_[to].unvisited;
    }
  }

  /// Returns the vertices with those nearest the roots first.
  std::vector<size_t> spread_reach(size_t marker) {
    std::vector<size_t> order;
    for (size_t v = 0; v < vertices_.size(); ++v) {
      if (vertices_[v].unvisited == 0) order.push_back(v);
    }
    for (size_t i = 0; i < order.size(); ++i) {
      Vertex& vertex = vertices_[order[i]];
      if (vertex.is_users()) vertex.reach = sets_.with(vertex.reach, marker++);
      for (const size_t to : vertex.next) {
        vertices_[to].reach = sets_.join(vertices_[to].reach, vertex.reach);
        if (--vertices_[to].unvisited == 0) order.push_back(to);
      }
    }
    return order;
  }

  /// Where eager's engine has a vertex in its order. A hook comes just after its tensor's node.
  [[nodiscard]] std::pair<uint64_t, bool> turn_of(size_t v) const {
    const Edge own(vertices_[v].node, 0);
    const Edge behind = behind_hook(own);
    return {behind.function->sequence_nr(), behind != own};
  }

  /// Numbers the stages in the order of the forward. A distributed program's are also cut wherever
  /// eager would pass from one to another, so that collectives keep their order.
  void group(std::vector<size_t> order) {
    const bool keeps_order = recorder_.facts().is_distributed;
    std::ranges::reverse(order);
    if (keeps_order) {
      std::ranges::stable_sort(order, {}, [&](size_t v) { return turn_of(v); });
    } else {
      std::ranges::stable_sort(order, {}, [&](size_t v) {
        return std::pair(-sets_.size(vertices_[v].reach), vertices_[v].is_users());
      });
    }
    std::map<std::pair<bool, Sets::Name>, size_t> found;
    for (const size_t v : order) {
      Vertex& vertex = vertices_[v];
      const std::pair key(vertex.is_users(), vertex.reach);
      if (keeps_order && !found.contains(key)) found.clear();
      vertex.stage = found.try_emplace(key, parts_.size()).first->second;
      if (vertex.stage == parts_.size()) {
        parts_.emplace_back();
        trace_.stages.push_back(
            {.is_user_backward = vertex.is_user_backward, .is_made_by_forward = vertex.is_custom});
      }
      parts_[vertex.stage].nodes.push_back(vertex.node.get());
    }
  }

  [[nodiscard]] bool leaves(size_t stage, const Edge& edge) const {
    return stages_.inputs_.contains(edge) ||
           vertices_[vertex_of_.at(edge.function.get())].stage != stage;
  }

  Link link_to(const Edge& edge) {
    if (!edge.is_valid()) return {};
    if (const auto it = stages_.inputs_.find(edge); it != stages_.inputs_.end())
      return {Link::Kind::Input, it->second};
    const size_t stage = vertices_[vertex_of_.at(edge.function.get())].stage;
    if (trace_.stages[stage].is_user_backward) return {Link::Kind::Stage, stage, edge.input_nr};
    std::vector<Edge>& grad_inputs = parts_[stage].grad_inputs;
    const auto [position, is_new] = positions_.try_emplace(edge, grad_inputs.size());
    if (is_new) grad_inputs.push_back(edge);
    return {Link::Kind::Stage, stage, position->second};
  }

  void link_user_backward(size_t s) {
    const Node& node = *parts_[s].nodes[0];
    BackwardStage& stage = trace_.stages[s];
    stage.index = user_backward_of_.at(&node);
    stage.grad_inputs = stages_.user_backwards_[stage.index].grad_inputs;
    const Edge own(stages_.user_backwards_[stage.index].node, 0);
    stage.is_hook = behind_hook(own) != own;
    stage.is_spent = stages_.is_spent(own.function);
    for (const Edge& edge : node.next_edges()) stage.exits.push_back(link_to(edge));
  }

  at::Tensor placeholder(const BackwardStage::GradInput& grad_input, const ir::Order& order,
                         std::vector<ir::ValueId>& tangents) {
    if (const auto sharding = std::static_pointer_cast<const Sharding>(grad_input.sharding)) {
      const at::Tensor local = placeholder(
          {grad_input.dtype, grad_input.device, sharding->local_sizes(grad_input.sizes)}, order,
          tangents);
      return make_sharded(recorder_, {local, sharding}, grad_input.sizes,
                          ir::layout_of({order}, grad_input.sizes).strides);
    }
    ir::Value value{grad_input.dtype, grad_input.sizes, {order}, grad_input.sizes};
    value.device = recorder_.use(grad_input.device);
    const Val tangent = recorder_.builder().add_external(
        ir::Input{static_cast<int>(tangents.size())}, {}, {value})[0];
    tangents.push_back(tangent.id);
    at::Tensor ones;
    run_for_real(recorder_, [&] {
      ones = recorder_.backends()[value.device]
                 ->allocate(hints_of(grad_input.sizes), order, aten::to_torch(grad_input.dtype))
                 .fill_(1);
    });
    return recorder_.make_tensor(recorder_.window_on(tangent), ones);
  }

  [[nodiscard]] runtime::ShardingPtr expected_sharding(const Edge& edge) const {
    const auto it = shardings_.find(edge);
    const bool is_seen = it != shardings_.end();
    const auto known = is_seen ? it->second : recorder_.autograd().taping.sharding_at(edge);
    return known ? known->expect_gradient(is_seen) : nullptr;
  }

  /// Ends each edge that leaves the stage in a passage to nowhere. Returns the edges and the
  /// passages.
  std::pair<std::vector<Edge>, std::vector<Edge>> cut_off(size_t s) {
    std::vector<Edge> exits;
    std::unordered_map<Edge, size_t> positions;
    std::vector<Edge> ends;
    for (Node* node : parts_[s].nodes) {
      for (size_t i = 0; i < node->num_outputs(); ++i) {
        const Edge edge = node->next_edge(i);
        if (!edge.is_valid() || !leaves(s, edge)) continue;
        if (positions.emplace(edge, exits.size()).second) {
          exits.push_back(edge);
          ends.push_back(runtime::passage(edge));
        }
        redirect(*node, i, ends[positions[edge]]);
      }
    }
    return {exits, ends};
  }

  void trace_subgraph(size_t s) {
    const ir::Graph& graph = recorder_.builder().graph();
    const Piece& part = parts_[s];
    BackwardStage& stage = trace_.stages[s];
    stage.index = trace_.joint.subgraphs.size();
    for (const Edge& edge : part.grad_inputs)
      stage.grad_inputs.emplace_back(grad_input_of(recorder_, edge))->sharding =
          expected_sharding(edge);
    const auto [exits, ends] = cut_off(s);
    std::vector<Edge> histories;
    for (const Edge& exit : exits) {
      stage.exits.push_back(link_to(exit));
      histories.push_back(behind_hook(exit));
    }
    trace_.tape.stages[s] =
        recorder_.autograd().taping.tape_of(part.nodes, part.grad_inputs, histories);

    passes::JointGraph::Subgraph subgraph{{graph.nodes.size()}, {graph.scope->symbols().size()}};
    if (!stage.is_made_by_forward) trace_gradients(s, exits, ends, subgraph);
    subgraph.saved = stage.is_made_by_forward
                         ? recorder_.autograd().taping.values_of(*part.nodes[0])
                         : recorder_.autograd().taping.take_saved(forward_values_);
    subgraph.nodes.end = graph.nodes.size();
    subgraph.symbols.end = graph.scope->symbols().size();
    // Hooks may change what they pack, so they must be given what eager's nodes save.
    if (recorder_.thread_state().packs_saved_tensors()) stage.is_made_by_forward = true;
    if (stage.is_made_by_forward)
      subgraph = {.saved = std::move(subgraph.saved), .keeps_saved = true};
    trace_.joint.subgraphs.push_back(std::move(subgraph));
  }

  void trace_gradients(size_t s, const std::vector<Edge>& exits, const std::vector<Edge>& ends,
                       passes::JointGraph::Subgraph& subgraph) {
    BackwardStage& stage = trace_.stages[s];
    Tensors tangents;
    for (const Edge& edge : parts_[s].grad_inputs) {
      const BackwardStage::GradInput& grad_input = *stage.grad_inputs[tangents.size()];
      const ir::Order order =
          orders_.try_emplace(edge, ir::contiguous_order(grad_input.sizes.size())).first->second;
      tangents.push_back(placeholder(grad_input, order, subgraph.tangents));
    }
    const Tensors gradients = runtime::run_between(parts_[s].grad_inputs, tangents, ends, false);
    for (size_t i = 0; i < exits.size(); ++i) {
      subgraph.gradients.push_back(ir::kNoValue);
      if (!gradients[i].defined()) continue;
      Traced& gradient = *Traced::of(gradients[i]);
      const Val local =
          (gradient.is_sharded() ? *Traced::of(gradient.shard().local) : gradient).read();
      subgraph.gradients.back() = local.id;
      Link& exit = stage.exits[i];
      exit.order = recorder_.builder().order(local);
      exit.sharding = gradient.shard().sharding;
      if (aten::kCopiesReducePartials && exit.sharding && exit.kind == Link::Kind::Input) {
        const Sizes& strides = gradient.window().layout.strides;
        for (size_t d = 0; d < strides.size(); ++d) {
          if (strides[d] == Expr(0)) exit.broadcast.push_back(d);
        }
      }
      orders_.emplace(exits[i], exit.order);
      shardings_.emplace(exits[i], gradient.shard().sharding);
    }
  }

  const Stages& stages_;
  Recorder& recorder_;
  runtime::Trace& trace_;
  std::unordered_map<const Node*, size_t> user_backward_of_;
  size_t forward_values_ = recorder_.builder().graph().values.size();
  Sets sets_;
  std::vector<Vertex> vertices_;
  std::unordered_map<const Node*, size_t> vertex_of_;
  std::unordered_map<Edge, size_t> positions_;  // of each gradient input, in its stage
  std::vector<Piece> parts_;                    // by stage
  std::unordered_map<Edge, ir::Order> orders_;  // that the gradient on an edge is likely to have
  std::unordered_map<Edge, std::shared_ptr<const Sharding>> shardings_;  // likewise
};

void Stages::add_input(const at::Tensor& traced, size_t index) {
  inputs_.emplace(gradient_edge(traced), index);
}

bool Stages::is_untouched(const at::Tensor& traced) const {
  return !traced.grad_fn() || inputs_.contains(gradient_edge(traced));
}

std::optional<size_t> Stages::input_at(const Edge& edge) const {
  const auto it = inputs_.find(edge);
  return it != inputs_.end() ? std::optional(it->second) : std::nullopt;
}

void Stages::spend(const std::vector<runtime::NodePtr>& nodes, std::vector<Edge> inputs) {
  const auto shared = std::make_shared<const std::vector<Edge>>(std::move(inputs));
  for (const runtime::NodePtr& node : nodes) spent_.emplace(node, shared);
}

/// The first spent node on each path becomes a user backward that nothing binds, and so raises as
/// eager's would. It leads straight to the inputs, so that a backward which asks for one comes to
/// it.
void Stages::cut_at_spent_nodes(const Tensors& roots) {
  std::vector<runtime::NodePtr> pending;
  for (const at::Tensor& root : roots) pending.push_back(gradient_edge(root).function);
  std::unordered_set<runtime::NodePtr> known;
  for (const UserBackward& user_backward : user_backwards_) known.insert(user_backward.node);
  for (std::unordered_set<const Node*> seen; !pending.empty();) {
    const runtime::NodePtr node = std::move(pending.back());
    pending.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    if (!is_spent(node)) {
      for (const Edge& edge : node->next_edges()) pending.push_back(edge.function);
      continue;
    }
    node->next_edges() = *spent_.at(node);
    if (known.contains(node)) continue;
    GradInputs grad_inputs(node->num_inputs());
    for (uint32_t i = 0; i < grad_inputs.size(); ++i) {
      if (!node->input_metadata(i).was_default_constructed())
        grad_inputs[i] = grad_input_of(recorder_, {node, i});
    }
    add_user_backward(node, std::move(grad_inputs));
  }
}

size_t Stages::add_user_backward(runtime::NodePtr node, GradInputs grad_inputs) {
  user_backwards_.push_back({std::move(node), std::move(grad_inputs)});
  return user_backwards_.size() - 1;
}

size_t Stages::add_hook(const at::Tensor& traced) {
  const Edge edge = gradient_edge(traced);
  const auto [it, is_new] = hooks_.try_emplace(edge, user_backwards_.size());
  if (is_new)
    add_user_backward(runtime::passage(edge, edge).function, {grad_input_of(recorder_, edge)});
  return it->second;
}

std::vector<Link> Stages::trace(const Tensors& roots, runtime::Trace& trace) {
  if (roots.empty()) return {};
  // A view whose base was written makes its history anew, with ops that belong to the forward.
  for (const at::Tensor& root : roots) std::ignore = root.grad_fn();
  recorder_.facts().begin_backward();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!spent_.empty()) cut_at_spent_nodes(roots);
  return Cutter(*this, trace).run(roots);
}

}  // namespace pliant::capture
