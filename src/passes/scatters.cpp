#include "passes/scatters.h"

#include <algorithm>

#include "passes/simplify.h"

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph chain_scatters(const Graph& graph) {
  const std::vector<int> readers = graph.readers();
  Graph out = graph;
  std::vector<int> producers = graph.producers();
  const auto is_zeros = [&](ValueId id) {
    const auto* fill = out.nodes[producers[id]].as<Fill>();
    return fill != nullptr && fill->value == 0;
  };
  // Such a sum is never -0, so adding 0 to it changes nothing.
  std::vector<bool> is_sum(graph.values.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    if (const auto* scatter = node.as<Scatter>())
      is_sum[node.results[0]] = scatter->op == PointOp::Add && is_zeros(node.operands[0]);
    if (!node.is<Map>() || node.as<Map>()->op != PointOp::Add) continue;
    const ValueId total = node.results[0];
    const Value& value = graph[total];
    const auto fits = [&](ValueId id) {
      return is_sum[id] && readers[id] == 1 && graph[id].sizes == value.sizes &&
             graph[id].packing.order == value.packing.order;
    };
    const auto [first, last] =
        std::ranges::minmax(node.operands, {}, [&](ValueId id) { return producers[id]; });
    Node& scatter = out.nodes[producers[last]];
    if ((value.dtype != DType::F32 && value.dtype != DType::F64) || value.lies_in >= 0 ||
        !value.packing.is_dense() || !fits(first) || !fits(last) || !is_zeros(scatter.operands[0]))
      continue;
    scatter.operands[0] = first;
    scatter.results[0] = total;
    producers[total] = producers[last];
    is_sum[total] = true;
    out.nodes[n].results.clear();  // so that it is pruned
  }
  return prune(out);
}

}  // namespace pliant::passes
