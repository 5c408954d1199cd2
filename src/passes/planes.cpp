#include "passes/planes.h"

#include <algorithm>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph keep_planes(const Graph& graph) {
  const std::vector<ValueId> bases = view_bases(graph);
  std::vector<bool> shows_strides(graph.values.size());
  const auto show = [&](const std::vector<ValueId>& ids) {
    for (const ValueId id : ids) shows_strides[bases[id]] = true;
  };
  show(graph.outputs);
  show(graph.saved);
  for (const Node& node : graph.nodes) {
    if (node.is<Library, Write, Scatter, Reshape, Matmul>()) show(node.operands);
  }

  Graph out = graph;
  std::vector<bool> is_planar(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (!node.is<Convolution, Map, Concat>()) continue;
    const ValueId id = node.results[0];
    const bool follows =
        std::ranges::any_of(node.operands, [&](ValueId x) -> bool { return is_planar[bases[x]]; });
    is_planar[id] =
        node.is<Convolution>() ||
        (follows && !shows_strides[id] && graph[id].lies_in < 0 && graph[id].sizes.size() == 4);
    if (is_planar[id]) out.values[id].packing = {contiguous_order(graph[id].sizes.size())};
  }
  return out;
}

}  // namespace pliant::passes
