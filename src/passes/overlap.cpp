#include "passes/overlap.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph delay_readers(const Graph& graph) {
  Graph out = graph.without_nodes();
  std::vector<Node> delayed;
  std::unordered_set<ValueId> pending;  // results on their way, and what is computed from them
  const auto release = [&] {
    std::ranges::move(std::exchange(delayed, {}), std::back_inserter(out.nodes));
    pending.clear();
  };

  for (const Node& node : graph.nodes) {
    const bool waits =
        std::ranges::any_of(node.operands, [&](ValueId id) { return pending.contains(id); });
    // What is delayed may read the version that a write replaces.
    const bool overwrites = writes_in_place(graph, node);
    if ((waits && has_effect(node)) || (overwrites && (waits || !delayed.empty()))) release();
    const bool is_delayed = waits && !has_effect(node) && !overwrites;
    (is_delayed ? delayed : out.nodes).push_back(node);
    if (is_delayed || communicates(node)) pending.insert(node.results.begin(), node.results.end());
  }
  release();
  return out;
}

}  // namespace pliant::passes
