#include "passes/hoist.h"

#include <algorithm>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

namespace {

/// The program may count on such a wait for an earlier copy to the host, so no read passes one.
bool waits_for_gpu(const Graph& graph, const Node& node) {
  const auto is_on_gpu = [&](ValueId id) { return graph[id].device == Device::Gpu; };
  return node.is<Bind, Library>() && std::ranges::any_of(node.operands, is_on_gpu) &&
         (node.is<Bind>() || (!node.results.empty() && !is_on_gpu(node.results[0])));
}

}  // namespace

Graph hoist_reads(const Graph& graph) {
  std::vector<bool> is_early(graph.values.size());
  const auto has_early_operands = [&](const Node& node) {
    return std::ranges::all_of(node.operands, [&](ValueId id) -> bool { return is_early[id]; });
  };
  for (const Node& node : graph.nodes) {
    const auto* fill = node.as<Fill>();
    if (node.is<Input, Map>() || (fill != nullptr && is_known_on_entry(fill->value)))
      is_early[node.results[0]] = graph[node.results[0]].sizes.empty() && has_early_operands(node);
  }

  std::vector<bool> is_read(graph.values.size());
  std::vector<int> turns(graph.nodes.size());
  const auto waits = [&](const Node& node) { return waits_for_gpu(graph, node); };
  const size_t first_wait = std::ranges::find_if(graph.nodes, waits) - graph.nodes.begin();
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    const bool moves = node.is<Bind>() ? n < first_wait && has_early_operands(node)
                                       : !node.results.empty() && is_read[node.results[0]];
    for (const ValueId id : moves ? node.operands : std::vector<ValueId>()) is_read[id] = true;
    turns[n] = moves ? 1 : 2;
    if (node.is<Input>()) turns[n] = 0;
  }
  if (std::ranges::count(turns, 1) == 0) return graph;

  Graph out = graph.without_nodes();
  for (const int turn : {0, 1, 2}) {
    for (size_t n = 0; n < turns.size(); ++n) {
      if (turns[n] == turn) out.nodes.push_back(graph.nodes[n]);
    }
  }
  return out;
}

}  // namespace pliant::passes
