#include "passes/min_cut.h"

#include <algorithm>
#include <limits>

namespace pliant::passes {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// Maximum flow by Dinic's method. Edge `e ^ 1` is the reverse of edge `e`.
class Network {
 public:
  explicit Network(size_t size) : out_(size) {}

  void connect(int from, int to, double capacity) {
    out_[from].push_back(static_cast<int>(edges_.size()));
    edges_.push_back({to, capacity});
    out_[to].push_back(static_cast<int>(edges_.size()));
    edges_.push_back({from, 0});
  }

  /// Saturates the network. Returns each vertex's distance from the source, or -1 if it is cut off.
  std::vector<int> saturate(int source, int sink) {
    std::vector<int> levels = distances(source);
    for (; levels[sink] >= 0; levels = distances(source)) push_along(levels, source, sink);
    return levels;
  }

 private:
  struct Edge {
    int to;
    double room;
  };

  [[nodiscard]] std::vector<int> distances(int source) const {
    std::vector<int> levels(out_.size(), -1);
    levels[source] = 0;
    std::vector<int> queue = {source};
    for (size_t i = 0; i < queue.size(); ++i) {
      for (const int e : out_[queue[i]]) {
        if (edges_[e].room <= 0 || levels[edges_[e].to] >= 0) continue;
        levels[edges_[e].to] = levels[queue[i]] + 1;
        queue.push_back(edges_[e].to);
      }
    }
    return levels;
  }

  void push_along(const std::vector<int>& levels, int source, int sink) {
    std::vector<size_t> tried(out_.size());
    std::vector<int> path;
    while (tried[source] < out_[source].size()) {
      const int at = path.empty() ? source : edges_[path.back()].to;
      if (at == sink) {
        double flow = kUnbounded;
        for (const int e : path) flow = std::min(flow, edges_[e].room);
        for (const int e : path) {
          edges_[e].room -= flow;
          edges_[e ^ 1].room += flow;
        }
        path.clear();
      } else if (tried[at] == out_[at].size()) {
        ++tried[edges_[path.back() ^ 1].to];
        path.pop_back();
      } else if (const int e = out_[at][tried[at]];
                 edges_[e].room > 0 && levels[edges_[e].to] == levels[at] + 1) {
        path.push_back(e);
      } else {
        ++tried[at];
      }
    }
  }

  std::vector<Edge> edges_;
  std::vector<std::vector<int>> out_;
};

}  // namespace

// Flow runs from what is needed to what cannot be computed. Each vertex is an edge of the network,
// from `2 v` to `2 v + 1`, and only those edges are bounded.
std::vector<bool> min_cut(const std::vector<CutVertex>& vertices) {
  const int count = static_cast<int>(vertices.size());
  const int source = 2 * count;
  const int sink = source + 1;
  Network network(sink + 1);
  for (int v = 0; v < count; ++v) {
    network.connect(2 * v, 2 * v + 1, vertices[v].cost);
    if (vertices[v].is_needed) network.connect(source, 2 * v, kUnbounded);
    if (vertices[v].operands.empty()) network.connect(2 * v + 1, sink, kUnbounded);
    for (const int operand : vertices[v].operands)
      network.connect(2 * v + 1, 2 * operand, kUnbounded);
  }
  const std::vector<int> levels = network.saturate(source, sink);
  std::vector<bool> kept(vertices.size());
  for (size_t v = 0; v < kept.size(); ++v) kept[v] = levels[2 * v] >= 0 && levels[2 * v + 1] < 0;
  return kept;
}

}  // namespace pliant::passes
