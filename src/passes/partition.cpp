#include "passes/partition.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>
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

/// Copies nodes into another graph, each after whatever it needs, which thus lives no longer than
/// it must.
class Copier {
 public:
  Copier(const Graph& from, const std::vector<int>& producers, Graph& into)
      : from_(from), producers_(producers), into_(into) {}

  void add_input(ValueId id, Value value, size_t index) {
    renamed_[id] = into_.add_value(std::move(value));
    into_.nodes.push_back({Input{static_cast<int>(index)}, {}, {renamed_[id]}});
  }

  void copy_node(size_t position) {
    // Each with the number of its operands that are known to be there.
    for (std::vector<std::pair<size_t, size_t>> stack = {{position, 0}}; !stack.empty();) {
      const Node& original = from_.nodes[stack.back().first];
      if (size_t& next = stack.back().second; next < original.operands.size()) {
        const ValueId id = original.operands[next++];
        if (!renamed_.contains(id)) stack.emplace_back(producers_[id], 0);
        continue;
      }
      Node node = original;
      for (ValueId& id : node.operands) id = renamed_.at(id);
      for (ValueId& id : node.results) {
        const ValueId fresh = into_.add_value(from_[id]);
        renamed_.emplace(std::exchange(id, fresh), fresh);
      }
      into_.nodes.push_back(std::move(node));
      stack.pop_back();
    }
  }

  ValueId copy_value(ValueId id) {
    if (!renamed_.contains(id)) copy_node(producers_[id]);
    return renamed_.at(id);
  }

 private:
  const Graph& from_;
  const std::vector<int>& producers_;
  Graph& into_;
  std::unordered_map<ValueId, ValueId> renamed_;
};

bool can_run_again(const Node& node) {
  return !node.is<Input>() && !communicates(node) && !draws_random_numbers(node);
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
    find_visible();
    for (const Check& check : graph_.checks)
      checks_.emplace(check.condition.is_constant() ? 0 : check.condition.term()->newest_symbol,
                      &check);
  }

  Partition run() {
    Partition parts{graph_.without_nodes()};
    parts.forward.nodes.assign(graph_.nodes.begin(),
                               graph_.nodes.begin() + static_cast<ptrdiff_t>(joint_.forward_nodes));
    parts.forward.checks = checks_on({0, joint_.forward_symbols});
    const auto forward =
        joint_.eager_forward ? joint_.eager_forward : std::make_shared<const Graph>(parts.forward);
    for (const JointGraph::Subgraph& subgraph : joint_.subgraphs)
      parts.subgraphs.emplace_back(split(subgraph)).forward = forward;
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
    std::vector<const Check*> found;
    for (auto it = checks_.lower_bound(symbols.begin); it != checks_.lower_bound(symbols.end); ++it)
      found.push_back(it->second);
    std::ranges::sort(found);  // into the graph's order
    std::vector<Check> checks;
    for (const Check* check : found) checks.push_back(*check);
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
        if (node.is<Matmul, Convolution, Library>()) in_memory_[root_of(id)] = true;
      }
      if (node.is<View, Reshape, Constant, Fill, Iota>()) {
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
    for (const auto& [region, keeps_products] : joint_.checkpoints) {
      for (const Node& node :
           std::span(graph_.nodes).subspan(region.begin, region.end - region.begin)) {
        if (!can_run_again(node) || (keeps_products && is_product(node))) continue;
        // To compute a result again would bring all of the region to life before its turn.
        for (const ValueId id : node.results) {
          if (last_read[id] < region.end) {
            policies_[id] = Policy::Recompute;
          } else if (policies_[id] == Policy::Choose) {
            policies_[id] = Policy::Keep;
          }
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

  void find_visible() {
    for (const Node& node : std::span(graph_.nodes).first(joint_.forward_nodes)) {
      if (const auto* input = node.as<Input>())
        visible_[node.results[0]] = {true, static_cast<size_t>(input->index), node.results[0]};
    }
    for (const ValueId id : joint_.overwritten) visible_.erase(id);
    for (size_t i = 0; i < graph_.outputs.size(); ++i)
      visible_.emplace(graph_.outputs[i], Kept{false, i, graph_.outputs[i]});
  }

  /// Where the caller has this value, if it does.
  [[nodiscard]] std::optional<Kept> visible(ValueId id) const {
    const auto it = visible_.find(id);
    return it != visible_.end() ? std::optional(it->second) : std::nullopt;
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
    Values must_keep;  // if they are needed at all
    while (vertices.size() < ids.size()) {
      const ValueId id = ids[vertices.size()];
      CutVertex& vertex = vertices.emplace_back(CutVertex{cost(id, needed), needed.contains(id)});
      if (policies_[id] != Policy::Choose) continue;
      const Values operands = behind(producer(id).operands);
      // The caller may change these through `.data`, which eager's saved values would not show.
      const auto is_live = [&](ValueId x) {
        return needed.contains(x) && visible(x) && is_float(graph_[x].dtype);
      };
      // To gather from one of the caller's again would take a copy of all of it.
      const bool is_from_table =
          producer(id).is<Gather>() && visible(root_of(producer(id).operands[0]));
      if (is_from_table || std::ranges::any_of(operands, is_live)) {
        must_keep.insert(id);
        continue;
      }
      if (operands.empty()) vertex.cost = 0;
      for (const ValueId operand : operands) {
        if (positions.emplace(operand, ids.size()).second) ids.push_back(operand);
        vertex.operands.push_back(positions[operand]);
      }
    }
    const std::vector<bool> cut = min_cut(vertices);
    Values kept;
    for (size_t v = 0; v < ids.size(); ++v) {
      const bool is_from_nothing = policies_[ids[v]] == Policy::Choose &&
                                   vertices[v].operands.empty() && !must_keep.contains(ids[v]);
      if ((cut[v] && !is_from_nothing) || (vertices[v].is_needed && visible(ids[v])))
        kept.insert(ids[v]);
    }
    return kept;
  }

  BackwardGraph split(const JointGraph::Subgraph& subgraph) {
    // The tangents come first, and the symbols that a node binds must be known before any is used.
    std::vector<ValueId> targets;
    for (size_t n = subgraph.nodes.begin; n < subgraph.nodes.end; ++n) {
      const Node& node = graph_.nodes[n];
      if (binds_symbols(graph_, node) || communicates(node))
        std::ranges::copy(node.is<Bind>() ? node.operands : node.results,
                          std::back_inserter(targets));
    }
    std::ranges::copy_if(subgraph.gradients, std::back_inserter(targets),
                         [](ValueId id) { return id != kNoValue; });
    Values needed = subgraph.keeps_saved ? Values(subgraph.saved.begin(), subgraph.saved.end())
                                         : behind(targets);
    BackwardGraph backward{{.scope = graph_.scope, .checks = checks_on(subgraph.symbols)}};
    std::ranges::copy(subgraph.premises, std::back_inserter(backward.graph.checks));
    backward.has_premises = !subgraph.premises.empty();
    for (const ValueId id : behind(subgraph.seeds)) {
      if (needed.contains(id)) continue;
      if (const auto outside = visible(id)) {
        backward.lent.push_back(*outside);
      } else {
        needed.insert(id);
      }
    }
    const Values kept = subgraph.keeps_saved ? needed : choose(needed);
    Copier copier(graph_, producers_, backward.graph);
    for (const ValueId id : kept) {
      const std::optional<Kept> outside = needed.contains(id) ? visible(id) : std::nullopt;
      if (!outside && saved_at_.emplace(id, graph_.outputs.size() + saved_.size()).second)
        saved_.push_back(id);
      Value value = graph_[id];
      if (!outside && (value.is_alias || producer(id).is<Input>()))
        value.packing = {value.packing.order};
      value.declared = value.sizes;
      value.is_alias = false;
      copier.add_input(id, std::move(value), subgraph.tangents.size() + backward.kept.size());
      backward.kept.push_back(outside ? *outside : Kept{false, saved_at_[id], id});
    }
    for (const size_t n : live_nodes(subgraph, targets)) copier.copy_node(n);
    for (const ValueId id : subgraph.tangents) backward.tangents.push_back(copier.copy_value(id));
    for (const ValueId id : subgraph.gradients)
      backward.gradients.push_back(id == kNoValue ? id : copier.copy_value(id));

    backward.saved = subgraph.saved;
    for (const ValueId id : subgraph.saved) {
      if (const auto outside = visible(id); outside && !needed.contains(id))
        backward.watched.push_back(*outside);
    }
    std::erase_if(backward.lent, [&](const Kept& lent) { return kept.contains(lent.value); });
    return backward;
  }

  [[nodiscard]] std::set<size_t> live_nodes(const JointGraph::Subgraph& subgraph,
                                            std::vector<ValueId> pending) const {
    std::set<size_t> live;
    for (size_t n = subgraph.nodes.begin; n < subgraph.nodes.end; ++n) {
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

  const JointGraph& joint_;
  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<Policy> policies_;
  std::vector<bool> in_memory_;
  std::vector<ValueId> saved_;
  std::unordered_map<ValueId, size_t> saved_at_;
  std::unordered_map<ValueId, Kept> visible_;
  std::multimap<size_t, const Check*> checks_;  // by their newest symbols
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

Graph recompute_saved(const BackwardGraph& backward, std::vector<ValueId>& found) {
  const Graph& forward = *backward.forward;
  const std::vector<int> producers = forward.producers();
  Graph graph{.scope = forward.scope};
  Copier copier(forward, producers, graph);
  std::unordered_set<ValueId> kept;
  const auto take = [&](ValueId id, Value value) {
    copier.add_input(id, std::move(value), kept.size());
    kept.insert(id);
  };
  for (size_t i = 0; i < backward.kept.size(); ++i) {
    if (backward.is_eagers(backward.kept[i]))
      take(backward.kept[i].value, backward.graph[backward.graph.nodes[i].results[0]]);
  }
  for (const Kept& lent : backward.lent) {
    Value value = forward[lent.value];
    value.declared = value.sizes;
    value.is_alias = false;
    take(lent.value, std::move(value));
  }
  std::vector<bool> is_known(forward.values.size());
  for (const Node& node : forward.nodes) {
    const bool can_run =
        can_run_again(node) &&
        std::ranges::all_of(node.operands, [&](ValueId id) -> bool { return is_known[id]; });
    for (const ValueId id : node.results) is_known[id] = can_run || kept.contains(id);
  }
  for (const ValueId id : backward.saved) {
    if (!is_known[id] || kept.contains(id)) continue;
    found.push_back(id);
    graph.outputs.push_back(copier.copy_value(id));
  }
  return graph;
}

}  // namespace pliant::passes
