#include "passes/hoist.h"

#include <algorithm>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph hoist_reads(const Graph& graph) {
  std::vector<bool> is_early(graph.values.size());
  const auto has_early_operands = [&](const Node& node) {
    return std::ranges::all_of(node.operands, [&](ValueId id) -> bool { return is_early[id]; });
  };
  for (const Node& node : graph.nodes) {
    // A read from a GPU waits, and the program may count on that for a copy that came before it.
    if (!node.results.empty() && graph[node.results[0]].device == Device::Gpu) continue;
    const auto* fill = node.as<Fill>();
    if (node.is<Input, Map>() || (fill != nullptr && is_known_on_entry(fill->value)))
      is_early[node.results[0]] = graph[node.results[0]].sizes.empty() && has_early_operands(node);
  }

  std::vector<bool> is_read(graph.values.size());
  std::vector<int> turns(graph.nodes.size());
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    const bool moves = node.is<Bind>() ? has_early_operands(node)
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
