#include "passes/partition.h"

#include <algorithm>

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

}  // namespace

Partition partition(const JointGraph& joint) {
  const Graph& graph = joint.graph;
  Partition parts{graph.without_nodes(), graph.without_nodes(), joint.tangents, joint.gradients};
  Graph& forward = parts.forward;
  Graph& backward = parts.backward;
  const auto boundary = graph.nodes.begin() + static_cast<ptrdiff_t>(joint.forward_nodes);
  forward.nodes.assign(graph.nodes.begin(), boundary);
  backward.nodes.assign(boundary, graph.nodes.end());
  backward.outputs = joint.gradients;
  std::erase(backward.outputs, kNoValue);
  backward = prune(backward, [&](const Node& node) { return binds_symbols(graph, node); });

  const auto in_forward = [&](const Check& check) {
    return check.condition.is_constant() ||
           static_cast<size_t>(check.condition.term()->newest_symbol) < joint.forward_symbols;
  };
  std::erase_if(backward.checks, in_forward);
  std::erase_if(forward.checks, std::not_fn(in_forward));

  std::vector<bool> read(graph.values.size());
  for (const ValueId id : backward.outputs) read[id] = true;
  for (const Node& node : backward.nodes) {
    for (const ValueId id : node.operands) read[id] = true;
  }
  std::vector<Node> prologue;
  for (size_t n = joint.forward_nodes; n-- > 0;) {
    const Node& node = graph.nodes[n];
    for (const ValueId id : node.results) {
      if (!read[id]) continue;
      if (node.is<View, Reshape, Fill, Iota>()) {
        for (const ValueId operand : node.operands) read[operand] = true;
        prologue.push_back(node);
        continue;
      }
      Value& value = backward.values[id];
      value.declared = value.sizes;
      prologue.push_back(
          {Input{static_cast<int>(joint.tangents.size() + forward.saved.size())}, {}, {id}});
      if (std::ranges::find(joint.overwritten, id) == joint.overwritten.end()) {
        forward.saved.push_back(id);
      } else {
        value.packing = {value.packing.order};
        forward.saved.push_back(
            forward.add(Map{PointOp::Copy}, {id}, value.dtype, value.sizes, value.packing.order));
      }
    }
  }
  backward.nodes.insert(backward.nodes.begin(), prologue.rbegin(), prologue.rend());
  return parts;
}

Graph specialize_backward(const Partition& partition, const std::vector<bool>& present,
                          std::vector<bool>& wanted) {
  enum Flow : uint8_t { kFromNoTangent, kFromAbsent, kFromPresent };
  Graph graph = partition.backward.without_nodes();
  std::vector<Flow> flows(graph.values.size(), kFromNoTangent);
  for (size_t i = 0; i < present.size(); ++i)
    flows[partition.tangents[i]] = present[i] ? kFromPresent : kFromAbsent;
  for (const Node& node : partition.backward.nodes) {
    Flow flow = node.is<Input>() ? flows[node.results[0]] : kFromNoTangent;
    for (const ValueId id : node.operands) flow = std::max(flow, flows[id]);
    for (const ValueId id : node.results) flows[id] = flow;
    // A backward is linear in its tangents, so whatever flows only from absent ones is zero.
    if (flow != kFromAbsent || (!node.is<Input>() && binds_symbols(graph, node)) ||
        node.is<View, Reshape>()) {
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
    const ValueId id = partition.gradients[i];
    wanted[i] = wanted[i] && id != kNoValue && flows[id] != kFromAbsent;
    if (wanted[i]) graph.outputs.push_back(id);
  }
  return prune(graph, [&](const Node& node) { return binds_symbols(graph, node); });
}

}  // namespace pliant::passes
