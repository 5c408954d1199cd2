#include "passes/partition.h"

#include <algorithm>
#include <set>
#include <utility>

#include "passes/min_cut.h"
#include "passes/simplify.h"

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

namespace {

/// In a backward, a library call matters only for its results and the symbols that those bind.
bool binds_symbols(const Graph& graph, const Node& node) {
  return node.is<Input, Bind>() ||
         (node.is<Library>() && std::ranges::any_of(node.results, [&](ValueId id) {
            const Value& value = graph[id];
            return value.declared != value.sizes ||
                   !std::ranges::all_of(value.sizes, shape::is_known_on_entry);
          }));
}

/// What a backward may do about a value of the forward.
enum class Policy : uint8_t { Keep, Choose, Recompute };

class Partitioner {
 public:
  explicit Partitioner(const JointGraph& joint)
      : joint_(joint),
        graph_(joint.graph),
        producers_(graph_.producers()),
        policies_(graph_.values.size(), Policy::Keep),
        in_memory_(graph_.values.size()) {
    choose_policies();
  }

  Partition run() {
    Partition parts{graph_.without_nodes()};
    parts.forward.nodes.assign(graph_.nodes.begin(),
                               graph_.nodes.begin() + static_cast<ptrdiff_t>(joint_.forward_nodes));
    parts.forward.checks = checks_on({0, joint_.forward_symbols});
    for (const JointGraph::Segment& segment : joint_.segments)
      parts.segments.push_back(split(segment));
    parts.forward.saved = saved_;
    return parts;
  }

 private:
  using Values = std::set<ValueId>;
  // A longer chain would not fit one loop, so computing it again would store parts of it anyway.
  static constexpr int kLongestChain = 24;

  [[nodiscard]] const Node& producer(ValueId id) const { return graph_.nodes[producers_[id]]; }
  [[nodiscard]] bool in_forward(ValueId id) const {
    return std::cmp_less(producers_[id], joint_.forward_nodes);
  }

  [[nodiscard]] ValueId root_of(ValueId id) const {
    while (producer(id).is<View, Reshape>()) id = producer(id).operands[0];
    return id;
  }

  [[nodiscard]] std::vector<Check> checks_on(JointGraph::Span symbols) const {
    std::vector<Check> checks;
    std::ranges::copy_if(graph_.checks, std::back_inserter(checks), [&](const Check& check) {
      return symbols.contains(
          check.condition.is_constant() ? 0 : check.condition.term()->newest_symbol);
    });
    return checks;
  }

  void choose_policies() {
    std::vector<int> chain(graph_.values.size());
    std::vector<size_t> last_read(graph_.values.size());
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      const Node& node = graph_.nodes[n];
      int length = 0;
      for (const ValueId id : node.operands) {
        length = std::max(length, chain[id]);
        if (n < joint_.forward_nodes) last_read[root_of(id)] = n;
        if (node.is<Matmul, Library>()) in_memory_[root_of(id)] = true;
      }
      if (node.is<View, Reshape, Fill, Iota>()) {
        policies_[node.results[0]] = Policy::Recompute;
        chain[node.results[0]] = length;
      } else if (node.is<Map, Gather>() && length < kLongestChain) {
        policies_[node.results[0]] = Policy::Choose;
        chain[node.results[0]] = length + 1;
      }
    }
    // What a matmul or a library call reads is stored in any case.
    for (size_t id = 0; id < policies_.size(); ++id) {
      if (in_memory_[id] && policies_[id] == Policy::Choose) policies_[id] = Policy::Keep;
    }
    for (const JointGraph::Span& region : joint_.checkpoints) {
      for (const Node& node :
           std::span(graph_.nodes).subspan(region.begin, region.end - region.begin)) {
        const auto* call = node.as<Library>();
        if (node.is<Input>() || (call != nullptr && call->callee->draws_random_numbers())) continue;
        for (const ValueId id : node.results) {
          if (last_read[id] < region.end) policies_[id] = Policy::Recompute;
        }
      }
    }
  }

  /// The values behind these that need not be computed again.
  [[nodiscard]] Values behind(std::vector<ValueId> pending) const {
    Values found;
    Values seen;
    while (!pending.empty()) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (!seen.insert(id).second) continue;
      if (in_forward(id) && policies_[id] != Policy::Recompute) {
        found.insert(id);
      } else {
        std::ranges::copy(producer(id).operands, std::back_inserter(pending));
      }
    }
    return found;
  }

  /// Where the caller has this value, if it does.
  [[nodiscard]] std::optional<Kept> visible(ValueId id) const {
    if (const auto* input = producer(id).as<Input>();
        input != nullptr && std::ranges::count(joint_.overwritten, id) == 0)
      return Kept{true, static_cast<size_t>(input->index)};
    const auto output = std::ranges::find(graph_.outputs, id);
    if (output == graph_.outputs.end()) return std::nullopt;
    return Kept{false, static_cast<size_t>(output - graph_.outputs.begin())};
  }

  /// The bytes moved to keep a value. One that is not in memory yet must also be written.
  [[nodiscard]] double cost(ValueId id, const Values& needed) const {
    if (saved_at_.contains(id) || (needed.contains(id) && visible(id))) return 0;
    const bool is_stored = !visible(id) && (in_memory_[id] || !producer(id).is<Map, Gather>());
    double total = bytes(graph_[id].dtype) * (is_stored ? 1 : 2);
    for (const Expr size : graph_[id].sizes) total *= magnitude(graph_.scope->simplify(size));
    return total;
  }

  /// What to keep, given what eager keeps.
  [[nodiscard]] Values choose(const Values& needed) const {
    std::vector<ValueId> ids(needed.begin(), needed.end());
    std::unordered_map<ValueId, int> positions;
    for (const ValueId id : ids) positions.emplace(id, positions.size());
    std::vector<CutVertex> vertices;
    while (vertices.size() < ids.size()) {
      const ValueId id = ids[vertices.size()];
      CutVertex& vertex = vertices.emplace_back(CutVertex{cost(id, needed), needed.contains(id)});
      if (policies_[id] != Policy::Choose) continue;
      const Values operands = behind(producer(id).operands);
      if (operands.empty()) vertex.cost = 0;
      for (const ValueId operand : operands) {
        if (positions.emplace(operand, ids.size()).second) ids.push_back(operand);
        vertex.operands.push_back(positions[operand]);
      }
    }
    const std::vector<bool> cut = min_cut(vertices);
    Values kept;
    for (size_t v = 0; v < ids.size(); ++v) {
      const bool is_from_nothing =
          policies_[ids[v]] == Policy::Choose && vertices[v].operands.empty();
      if ((cut[v] && !is_from_nothing) || (vertices[v].is_needed && visible(ids[v])))
        kept.insert(ids[v]);
    }
    return kept;
  }

  BackwardGraph split(const JointGraph::Segment& segment) {
    // The tangents come first, and the symbols that a node binds must be known before any is used.
    std::vector<ValueId> targets;
    for (size_t n = segment.nodes.begin; n < segment.nodes.end; ++n) {
      const Node& node = graph_.nodes[n];
      if (binds_symbols(graph_, node) || communicates(node))
        std::ranges::copy(node.is<Bind>() ? node.operands : node.results,
                          std::back_inserter(targets));
    }
    std::ranges::copy_if(segment.gradients, std::back_inserter(targets),
                         [](ValueId id) { return id != kNoValue; });
    const Values needed = behind(targets);

    BackwardGraph backward{{.scope = graph_.scope, .checks = checks_on(segment.symbols)}};
    renamed_.clear();
    for (const ValueId id : choose(needed)) {
      const std::optional<Kept> outside = needed.contains(id) ? visible(id) : std::nullopt;
      if (!outside && saved_at_.emplace(id, graph_.outputs.size() + saved_.size()).second)
        saved_.push_back(id);
      Value value = graph_[id];
      if (!outside && (value.is_alias || producer(id).is<Input>()))
        value.packing = {value.packing.order};
      value.declared = value.sizes;
      value.is_alias = false;
      renamed_[id] = backward.graph.add_value(std::move(value));
      backward.graph.nodes.push_back(
          {Input{static_cast<int>(segment.tangents.size() + backward.kept.size())},
           {},
           {renamed_[id]}});
      backward.kept.push_back(outside ? *outside : Kept{false, saved_at_[id]});
    }
    for (const size_t n : live_nodes(segment, targets)) copy(n, backward.graph);
    for (const ValueId id : segment.tangents) backward.tangents.push_back(renamed_.at(id));
    for (const ValueId id : segment.gradients) {
      if (id != kNoValue && !renamed_.contains(id)) copy(producers_[id], backward.graph);
      backward.gradients.push_back(id == kNoValue ? id : renamed_.at(id));
    }
    return backward;
  }

  [[nodiscard]] std::set<size_t> live_nodes(const JointGraph::Segment& segment,
                                            std::vector<ValueId> pending) const {
    std::set<size_t> live;
    for (size_t n = segment.nodes.begin; n < segment.nodes.end; ++n) {
      if (graph_.nodes[n].is<Bind>()) live.insert(n);
    }
    while (!pending.empty()) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (!in_forward(id) && live.insert(producers_[id]).second)
        std::ranges::copy(producer(id).operands, std::back_inserter(pending));
    }
    return live;
  }

  /// Copies a node, after whatever it needs computed again, which thus lives no longer than it
  /// must.
  void copy(size_t position, Graph& into) {
    for (std::vector<size_t> stack = {position}; !stack.empty();) {
      Node node = graph_.nodes[stack.back()];
      const auto missing =
          std::ranges::find_if(node.operands, [&](ValueId id) { return !renamed_.contains(id); });
      if (missing != node.operands.end()) {
        stack.push_back(producers_[*missing]);
        continue;
      }
      for (ValueId& id : node.operands) id = renamed_.at(id);
      for (ValueId& id : node.results) {
        const ValueId fresh = into.add_value(graph_[id]);
        renamed_.emplace(std::exchange(id, fresh), fresh);
      }
      into.nodes.push_back(std::move(node));
      stack.pop_back();
    }
  }

  const JointGraph& joint_;
  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<Policy> policies_;
  std::vector<bool> in_memory_;
  std::vector<ValueId> saved_;
  std::unordered_map<ValueId, size_t> saved_at_;
  std::unordered_map<ValueId, ValueId> renamed_;  // into the segment being built
};

}  // namespace

Partition partition(const JointGraph& joint) { return Partitioner(joint).run(); }

Graph specialize_backward(const BackwardGraph& backward, const std::vector<bool>& present,
                          std::vector<bool>& wanted) {
  enum Flow : uint8_t { kFromNoTangent, kFromAbsent, kFromPresent };
  Graph graph = backward.graph.without_nodes();
  // A whole backward sends all that eager's does, since another rank may be running that.
  const bool is_whole = std::ranges::count(wanted, false) == 0;
  const auto must_run = [&](const Node& node) {
    return binds_symbols(graph, node) || (is_whole && communicates(node));
  };
  std::vector<Flow> flows(graph.values.size(), kFromNoTangent);
  for (size_t i = 0; i < present.size(); ++i)
    flows[backward.tangents[i]] = present[i] ? kFromPresent : kFromAbsent;
  for (const Node& node : backward.graph.nodes) {
    Flow flow = node.is<Input>() ? flows[node.results[0]] : kFromNoTangent;
    for (const ValueId id : node.operands) flow = std::max(flow, flows[id]);
    for (const ValueId id : node.results) flows[id] = flow;
    // A backward is linear in its tangents, so whatever flows only from absent ones is zero.
    if (flow != kFromAbsent || (!node.is<Input>() && must_run(node)) || node.is<View, Reshape>()) {
      graph.nodes.push_back(node);
      continue;
    }
    for (const ValueId id : node.results) {
      graph.values[id].packing = {graph[id].packing.order};
      graph.nodes.push_back({Fill{0}, {}, {id}, node.where});
    }
  }
  graph.outputs.clear();
  for (size_t i = 0; i < wanted.size(); ++i) {
    const ValueId id = backward.gradients[i];
    wanted[i] = wanted[i] && id != kNoValue && flows[id] != kFromAbsent;
    if (wanted[i]) graph.outputs.push_back(id);
  }
  return prune(graph, must_run);
}

}  // namespace pliant::passes
