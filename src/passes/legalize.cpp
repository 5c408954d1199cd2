#include "passes/legalize.h"

#include <algorithm>
#include <unordered_set>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph insert_copies(const Graph& graph) {
  Graph out = graph.without_nodes();
  std::vector<Placement> places(graph.values.size());
  const auto copy = [&](ValueId id, const Order& order) {
    const ValueId result = out.add(Map{PointOp::Copy}, {id}, out[id].dtype, out[id].sizes, order);
    places.push_back({result, layout_of(out[result].packing, out[result].sizes)});
    return result;
  };

  std::unordered_set<ValueId> taken;
  // A custom operator may keep what it is given, and whoever gets it from there may write to it.
  const bool copies_constants = std::ranges::any_of(graph.nodes, is_custom_operator);
  for (Node node : graph.nodes) {
    if (node.is<Constant>() && copies_constants) {
      const Value& value = graph[node.results[0]];
      const ValueId kept = out.add(node.op, {}, value.dtype, value.sizes, value.packing.order);
      out.values[kept].device = value.device;
      places.push_back({kept, layout_of(value.packing, value.sizes)});
      node = {Map{PointOp::Copy}, {kept}, node.results, node.where};
    }
    for (const ValueId result : node.results) {
      const auto attempt = [&] {
        return place(out, node, result, places[std::max(placing_operand(out, node, result), 0)]);
      };
      auto found = attempt();
      while (!found) {
        node.operands[0] = copy(node.operands[0], {});
        found = attempt();
      }
      places[result] = std::move(*found);
      if (is_given(node) || out[result].is_alias) taken.insert(result);
    }
    out.nodes.push_back(std::move(node));
  }

  const std::vector<int> producers = out.producers();
  const auto is_alias_of_input = [&](ValueId id) {
    if (!out[id].is_alias) return false;
    while (out[id].is_alias) id = places[out.nodes[producers[id]].operands[0]].root;
    return out.nodes[producers[id]].is<Input>();
  };
  for (ValueId& id : out.outputs) {
    if (is_alias_of_input(id) || out[id].lies_in >= 0) continue;
    const Placement& at = places[id];
    const Order order = pointwise_order(out[id].sizes, {at.layout.strides});
    const bool whole = id == at.root || (is_packed(at.layout, out[id].sizes, order).is_true() &&
                                         product(out[id].sizes) == product(out[at.root].sizes));
    if (!whole || !taken.insert(at.root).second) {
      id = copy(id, id == at.root ? Order(out[id].packing.order) : order);
    }
  }
  for (ValueId& id : out.saved) {
    if (taken.contains(places[id].root)) id = copy(id, Order(out[id].packing.order));
  }
  return out;
}

}  // namespace pliant::passes
