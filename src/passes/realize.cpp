#include "passes/realize.h"

#include <algorithm>

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

// These bound the size of a loop body, and with it the depth of recursion that builds one.
constexpr int kMaxInlinedOps = 24;
constexpr int kMaxInlinedStreams = 8;
// Work that is cheaper to repeat than to store.
constexpr int kRepeatableOps = 8;

struct Demand {
  int readers = 0;
  bool in_memory = false;  // some reader needs an address
  bool repeated = false;   // some reader visits each element many times
};

/// What inlining a value brings into a loop.
struct Weight {
  int ops = 0;
  int loads = 0;
  int streams = 0;
  bool costly = false;
};

bool repeats_elements(const View& view, const Sizes& sizes) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto still = [&](const Affine& dim) { return dim.strides[i] == 0; };
    if (sizes[i] != 1 && std::ranges::all_of(view.map.dims, still)) return true;
  }
  return false;
}

std::vector<Demand> demands(const Graph& graph) {
  std::vector<Demand> of(graph.values.size());
  for (const ValueId id : graph.outputs) of[id].in_memory = true;
  for (const ValueId id : graph.saved) of[id].in_memory = true;
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Demand& operand = of[node.operands[i]];
      if (const auto* view = node.as<View>()) {
        const Demand& result = of[node.results[0]];
        operand.readers += result.readers;
        operand.in_memory |= result.in_memory;
        operand.repeated |=
            result.repeated || repeats_elements(*view, graph[node.results[0]].sizes);
      } else if (!node.is<Write>() || i != 1) {
        // `x * x` reads `x` once.
        operand.readers += i > 0 && node.operands[i - 1] == node.operands[i] ? 0 : 1;
        operand.in_memory |=
            node.is<Reshape, Matmul, Library, Bind>() || (node.is<Gather>() && i == 0);
      }
    }
  }
  return of;
}

bool is_worth_storing(const Node& node, const Demand& demand, const Weight& weight) {
  if (demand.in_memory || weight.ops > kMaxInlinedOps || weight.streams > kMaxInlinedStreams)
    return true;
  const bool cheap = !weight.costly && weight.ops <= kRepeatableOps;
  if (demand.readers <= 1) return demand.repeated && !cheap;
  const bool moves = node.is<Map>() && node.operands.size() == 1 &&
                     info(node.as<Map>()->op).signature == Signature::Move;
  return !(cheap && weight.loads == 0) && !(moves && weight.ops == 1);
}

}  // namespace

Realization choose_realized(const Graph& graph) {
  const std::vector<Demand> demand = demands(graph);
  Realization result{std::vector<bool>(graph.values.size()),
                     std::vector<size_t>(graph.values.size())};
  std::vector<Weight> weights(graph.values.size());
  for (const Node& node : graph.nodes) {
    Weight weight{.ops = node.is<Map, Gather>() ? 1 : 0, .streams = node.is<Iota>() ? 1 : 0};
    weight.costly = node.is<Map>() && info(node.as<Map>()->op).signature == Signature::Maths;
    for (const ValueId id : node.operands) {
      const Weight& more = weights[id];
      weight = {weight.ops + more.ops, weight.loads + more.loads, weight.streams + more.streams,
                weight.costly || more.costly};
    }
    for (const ValueId id : node.results) {
      const bool optional = node.is<Fill, Iota, Map, Gather>();
      result.is_realized[id] =
          optional ? is_worth_storing(node, demand[id], weight) : !node.is<View, Reshape>();
      weights[id] = result.is_realized[id] ? Weight{.loads = 1, .streams = 1} : weight;
    }
  }

  for (const ValueId id : graph.outputs) result.last_read[id] = graph.nodes.size();
  for (const ValueId id : graph.saved) result.last_read[id] = graph.nodes.size();
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    size_t when = n;
    for (const ValueId id : node.results) {
      if (!result.is_realized[id] || graph[id].is_alias)
        when = std::max(when, result.last_read[id]);
    }
    for (const ValueId id : node.operands)
      result.last_read[id] = std::max(result.last_read[id], when);
  }
  return result;
}

}  // namespace pliant::passes
