#include "passes/realize.h"

#include <algorithm>

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

// These bound the size of a loop body, and with it the depth of recursion that builds one.
constexpr int kMaxInlinedOps = 24;
constexpr int kMaxInlinedCursors = 8;
// Work that is cheaper to repeat than to store.
constexpr int kRepeatableOps = 8;
constexpr int kOpsOnOneStream = 4;
constexpr int kReadersOfOneStream = 3;

struct Demand {
  int readers = 0;
  bool in_memory = false;  // some reader needs an address
  bool repeated = false;   // some reader visits each element many times
};

/// What inlining a value brings into a loop.
struct Weight {
  int ops = 0;
  int loads = 0;
  int streams = 0;  // the loads that are not broadcast
  int cursors = 0;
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
            node.is<Reshape>() || is_unfused(node) || (node.is<Gather>() && i == 0) ||
            (node.is<Scatter>() && i > 1 && writes_in_place(graph, node));  // to undo it by
      }
    }
  }
  return of;
}

bool is_worth_storing(const Node& node, const Demand& demand, const Weight& weight) {
  if (demand.in_memory || weight.ops > kMaxInlinedOps || weight.cursors > kMaxInlinedCursors)
    return true;
  const bool cheap = !weight.costly && weight.ops <= kRepeatableOps;
  if (demand.readers <= 1) return demand.repeated && !cheap;
  const bool moves = node.is<Map>() && node.operands.size() == 1 &&
                     info(node.as<Map>()->op).signature == Signature::Move;
  // Each reader would load one value in any case, so storing it would only add a write.
  const bool is_one_stream = weight.streams <= 1 && weight.ops <= kOpsOnOneStream &&
                             demand.readers <= kReadersOfOneStream && !demand.repeated;
  return !(cheap && (weight.loads == 0 || is_one_stream)) && !(moves && weight.ops == 1);
}

/// For each value, the position of the node that is to write its next version over it, or kNever.
std::vector<size_t> plan_overwrites(const Graph& graph, const std::vector<ValueId>& bases,
                                    const std::vector<bool>& is_realized) {
  std::vector<size_t> positions = in_place_writes(graph);
  std::vector<bool> is_read_later(graph.values.size());
  for (const ValueId id : graph.outputs) is_read_later[bases[id]] = true;
  for (const ValueId id : graph.saved) is_read_later[bases[id]] = true;
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    if (node.is<Write, Scatter>() && !writes_in_place(graph, node)) {
      const ValueId base = node.operands[0];
      if (is_realized[base] && !is_read_later[base] && positions[base] == kNever)
        positions[base] = n;
    }
    for (const ValueId id : node.operands) is_read_later[bases[id]] = true;
  }
  return positions;
}

/// Finds when each value is last read, and realizes whatever would otherwise be inlined into a loop
/// that comes too late for the version that it reads.
void read_before_overwrites(const Graph& graph, Realization& result) {
  const std::vector<ValueId> bases = view_bases(graph);
  const std::vector<size_t> overwritten_at = plan_overwrites(graph, bases, result.is_realized);
  // Whether a value goes only to writes, element by element. Those may read their own target.
  std::vector<bool> in_step(graph.values.size(), true);
  for (const ValueId id : graph.outputs) result.last_read[id] = graph.nodes.size();
  for (const ValueId id : graph.saved) result.last_read[id] = graph.nodes.size();
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    const Node& node = graph.nodes[n];
    if (is_done_write(node)) continue;
    size_t when = n;
    for (const ValueId id : node.results) {
      if (!result.is_realized[id] || graph[id].is_alias)
        when = std::max(when, result.last_read[id]);
    }
    const bool is_inlined = node.is<Map, Gather>() && !result.is_realized[node.results[0]];
    const bool keeps_step = is_inlined && node.is<Map>() && in_step[node.results[0]];
    const auto is_too_late = [&](ValueId id) {
      const size_t write = overwritten_at[bases[id]];
      if (write != when) return write < when;
      return !keeps_step || !graph.nodes[write].is<Write>() || graph.nodes[write].operands[1] != id;
    };
    if (is_inlined && std::ranges::any_of(node.operands, is_too_late)) {
      result.is_realized[node.results[0]] = true;
      when = n;
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId id = node.operands[i];
      result.last_read[id] = std::max(result.last_read[id], when);
      if (!keeps_step && !(node.is<Write>() && i == 2)) in_step[id] = false;
    }
  }
}

}  // namespace

Realization choose_realized(const Graph& graph) {
  const std::vector<Demand> demand = demands(graph);
  Realization result{std::vector<bool>(graph.values.size()),
                     std::vector<size_t>(graph.values.size())};
  std::vector<Weight> weights(graph.values.size());
  for (const Node& node : graph.nodes) {
    Weight weight{.ops = node.is<Map, Gather>() ? 1 : 0, .cursors = node.is<Iota>() ? 1 : 0};
    weight.costly = node.is<Map>() && info(node.as<Map>()->op).signature == Signature::Maths;
    for (const ValueId id : node.operands) {
      const Weight& more = weights[id];
      weight = {weight.ops + more.ops, weight.loads + more.loads, weight.streams + more.streams,
                weight.cursors + more.cursors, weight.costly || more.costly};
    }
    if (node.is<View>() && repeats_elements(*node.as<View>(), graph[node.results[0]].sizes))
      weight.streams = 0;
    for (const ValueId id : node.results) {
      const bool optional = node.is<Fill, Iota, Map, Gather>();
      result.is_realized[id] =
          optional ? is_worth_storing(node, demand[id], weight) : !node.is<View, Reshape>();
      weights[id] =
          result.is_realized[id] ? Weight{.loads = 1, .streams = 1, .cursors = 1} : weight;
    }
  }
  read_before_overwrites(graph, result);
  return result;
}

}  // namespace pliant::passes
