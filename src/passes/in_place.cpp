#include "passes/in_place.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

struct Update {
  ValueId result;
  int lies_in;
  /// For a write whose value is made in place: whether in a view of its base, or in all of it.
  enum class Done : uint8_t { No, InView, InBase } done = Done::No;
};
using Chain = std::vector<Update>;

class ChainFinder {
 public:
  explicit ChainFinder(const Graph& graph)
      : graph_(graph), producers_(graph.producers()), readers_(graph.readers()) {}

  /// The updates that lead from version `first` of an input to version `id`, or none if anything
  /// else does.
  [[nodiscard]] Chain find(ValueId input, ValueId first, ValueId id) const {
    const Affine layout = layout_of(graph_[input].packing, graph_[input].sizes);
    Chain chain;
    while (id != first) {
      const Node& node = producer(id);
      if (node.is<Map>() && node.as<Map>()->op == PointOp::Copy) {
        // An in-place op on a whole tensor is recorded as a copy of an updated one.
        chain.push_back({id, 0});
        id = follow_updates(node.operands[0], chain);
        if (id == node.operands[0]) return {};
        continue;
      }
      if (!node.is<Write>() || !is_view(node.operands[1], layout)) return {};
      const ValueId base = node.operands[0];
      const ValueId target = node.operands[1];
      // One on a view is recorded as an update of that view, which is then written to its base.
      Chain inner = target == base ? find(input, base, node.operands[2]) : Chain();
      if (target != base && follow_updates(node.operands[2], inner) != target) inner.clear();
      using Done = Update::Done;
      chain.push_back({id, 0,
                       inner.empty()    ? Done::No
                       : target == base ? Done::InBase
                                        : Done::InView});
      std::ranges::copy(inner, std::back_inserter(chain));
      id = base;
    }
    return chain;
  }

 private:
  [[nodiscard]] const Node& producer(ValueId id) const { return graph_.nodes[producers_[id]]; }

  /// The operand that a result is an updated copy of, or -1.
  [[nodiscard]] int updated_operand(ValueId id) const {
    const Node& node = producer(id);
    if (const auto* scatter = node.as<Scatter>())
      return coordinates_of(*scatter).has_value() ? 0 : -1;
    if (!node.is<Library>()) return -1;
    const std::span<const size_t> written = node.as<Library>()->callee->written();
    const size_t result = std::ranges::find(node.results, id) - node.results.begin();
    return result < written.size() ? static_cast<int>(written[result]) : -1;
  }

  /// Adds the updates that made a value and that nothing else reads. Returns where they began.
  ValueId follow_updates(ValueId id, Chain& chain) const {
    for (int operand = 0; readers_[id] == 1 && (operand = updated_operand(id)) >= 0;) {
      chain.push_back({id, operand});
      id = producer(id).operands[operand];
    }
    return id;
  }

  /// Whether the target of a write is a view when its base has this layout.
  [[nodiscard]] bool is_view(ValueId target, const Affine& layout) const {
    std::vector<ValueId> views;
    for (; producer(target).is<View, Reshape>(); target = producer(target).operands[0])
      views.push_back(target);
    std::optional<Placement> at = Placement{target, layout};
    for (const ValueId id : std::views::reverse(views)) {
      if (at) at = place(graph_, producer(id), id, *at);
    }
    return at.has_value();
  }

  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<int> readers_;
};

}  // namespace

Graph write_inputs_in_place(const Graph& graph, std::span<const WrittenInput> written) {
  Graph out = graph;
  const ChainFinder finder(graph);
  const std::vector<int> producers = graph.producers();
  const std::vector<ValueId> inputs = graph.inputs();
  for (const auto& [input, output] : written) {
    for (const Update& update : finder.find(inputs[input], inputs[input], graph.outputs[output])) {
      out.values[update.result].lies_in = update.lies_in;
      Node& node = out.nodes[producers[update.result]];
      if (update.done == Update::Done::InView) node.op = Write{.is_done = true};
      if (update.done == Update::Done::InBase)
        node = {Map{PointOp::Copy}, {node.operands[2]}, node.results, node.where};
    }
  }
  return out;
}

Graph copy_before_writes(const Graph& graph) {
  const std::vector<ValueId> versions = view_bases(graph);
  const std::vector<size_t> overwritten_at = in_place_writes(graph);
  Graph out = graph;
  std::map<std::pair<size_t, ValueId>, ValueId> copies;  // by the node that they must precede
  const auto read_before = [&](size_t write, ValueId& id) {
    const auto [it, is_new] = copies.try_emplace({write, id});
    if (is_new)
      it->second = out.add_value({.dtype = graph[id].dtype,
                                  .sizes = graph[id].sizes,
                                  .packing = {graph[id].packing.order},
                                  .device = graph[id].device});
    id = it->second;
  };

  std::vector<bool> is_copied(graph.values.size());  // a view of a copy, and so safe
  const auto read = [&](size_t at, ValueId& id) {
    const size_t write = overwritten_at[versions[id]];
    if (write >= at) return false;
    if (!is_copied[id]) read_before(write, id);
    return true;
  };
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    Node& node = out.nodes[n];
    if (is_done_write(node)) continue;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      ValueId& id = node.operands[i];
      const bool is_source = (node.is<Write>() && i == 2) || (node.is<Scatter>() && i > 0);
      if (is_source && versions[id] == versions[graph.nodes[n].operands[0]] &&
          overwritten_at[versions[id]] >= n) {
        read_before(n, id);
      } else if (read(n, id) && node.is<View, Reshape>()) {
        is_copied[node.results[0]] = true;
      }
    }
  }
  for (auto* list : {&out.outputs, &out.saved}) {
    for (ValueId& id : *list) read(graph.nodes.size(), id);
  }

  std::vector<Node> nodes = std::exchange(out.nodes, {});
  auto copy = copies.begin();
  for (size_t n = 0; n < nodes.size(); ++n) {
    for (; copy != copies.end() && copy->first.first == n; ++copy)
      out.nodes.push_back(
          {Map{PointOp::Copy}, {copy->first.second}, {copy->second}, nodes[n].where});
    out.nodes.push_back(std::move(nodes[n]));
  }
  return out;
}

}  // namespace pliant::passes
