#include "passes/reuse.h"

#include <algorithm>

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)
using Code = kernel::Instruction::Code;

struct Usage {
  size_t last_step = 0;
  int writes = 0;
  bool is_held = false;  // by the caller or a library, or under another name
  bool has_alias = false;
};

std::vector<Usage> usage_of(const Schedule& schedule, const Graph& graph) {
  const std::vector<Placement> places = place_all(graph);
  std::vector<Usage> usage(graph.values.size());
  for (const auto* list : {&graph.outputs, &graph.saved}) {
    for (const ValueId id : *list) usage[places[id].root].is_held = true;
  }
  for (const Node& node : graph.nodes) {
    if (!node.is<Input, Constant, Library>()) continue;
    for (const ValueId id : node.results) usage[id].is_held = true;
    if (std::ranges::none_of(node.results, [&](ValueId id) { return graph[id].is_alias; }))
      continue;
    for (const ValueId id : node.operands)
      usage[places[id].root].is_held = usage[places[id].root].has_alias = true;
  }

  for (size_t step = 0; step < schedule.size(); ++step) {
    const auto* kernel = std::get_if<Kernel>(&schedule[step]);
    if (kernel == nullptr) {
      for (const ValueId id : graph.nodes[std::get<Unfused>(schedule[step]).node].operands)
        usage[places[id].root].last_step = step;
      continue;
    }
    for (const auto& [id, dead] : kernel->results) {
      if (dead != kNoValue) usage[dead].is_held = true;
    }
    for (const LoopNest& nest : kernel->nests) {
      for (const kernel::Instruction& instruction : nest.body) {
        const ValueId id =
            instruction.has_cursor() ? nest.cursors[instruction.slot].buffer : kNoValue;
        if (id == kNoValue) continue;
        usage[id].last_step = step;
        usage[id].writes += instruction.writes() ? 1 : 0;
      }
    }
  }
  return usage;
}

/// Whether each element of `operand` is read only just before the store to the same place.
bool is_read_in_step(const LoopNest& nest, ValueId operand, const kernel::Instruction& store) {
  return std::ranges::all_of(nest.body, [&](const kernel::Instruction& other) {
    if (!other.has_cursor() || nest.cursors[other.slot].buffer != operand) return true;
    return other.code == Code::Load && other.index() < 0 && other.slot < store.slot &&
           nest.cursors[other.slot].address == nest.cursors[store.slot].address;
  });
}

bool have_one_type(const Value& a, const Value& b) {
  return a.dtype == b.dtype && a.sizes == b.sizes && a.packing.order == b.packing.order;
}

/// A buffer that one store of a one-loop kernel fills.
struct NewResult {
  size_t step;
  const LoopNest& nest;
  const kernel::Instruction& store;
  ValueId id;
  ValueId& takes_over;

  [[nodiscard]] bool can_replace(const Graph& graph, ValueId buffer) const {
    return have_one_type(graph[buffer], graph[id]) && is_read_in_step(nest, buffer, store);
  }
};

void for_each_new_result(Schedule& schedule, size_t first, const std::vector<Usage>& usage,
                         const std::function<void(const NewResult&)>& visit) {
  for (size_t step = first; step < schedule.size(); ++step) {
    auto* kernel = std::get_if<Kernel>(&schedule[step]);
    if (kernel == nullptr || kernel->nests.size() != 1) continue;
    const LoopNest& nest = kernel->nests[0];
    for (const kernel::Instruction& store : nest.body) {
      if (store.code != Code::Store || store.index() >= 0) continue;
      const ValueId id = nest.cursors[store.slot].buffer;
      const auto result = std::ranges::find(kernel->results, std::pair(id, kNoValue));
      if (result != kernel->results.end() && usage[id].writes == 1)
        visit({step, nest, store, id, result->second});
    }
  }
}

}  // namespace

void reuse_operands(Schedule& schedule, const Graph& graph) {
  std::vector<Usage> usage = usage_of(schedule, graph);
  const std::vector<int> producers = graph.producers();
  for_each_new_result(schedule, 0, usage, [&](const NewResult& result) {
    ValueId& newest = result.takes_over;  // the likeliest to be in cache
    for (const auto& [operand, address] : result.nest.cursors) {
      if (operand == kNoValue || usage[operand].is_held ||
          usage[operand].last_step != result.step || !result.can_replace(graph, operand))
        continue;
      if (newest == kNoValue || producers[operand] > producers[newest]) newest = operand;
    }
    if (newest != kNoValue) usage[newest].is_held = true;
  });
}

std::vector<size_t> overwrite_inputs(Schedule& schedule, const Graph& graph,
                                     std::span<const WrittenInput> written, size_t first) {
  const std::vector<Usage> usage = usage_of(schedule, graph);
  const std::vector<ValueId> inputs = graph.inputs();
  std::unordered_map<ValueId, WrittenInput> last_versions;
  for (const WrittenInput& pair : written) last_versions[graph.outputs[pair.output]] = pair;

  std::vector<size_t> outputs;
  for_each_new_result(schedule, first, usage, [&](const NewResult& result) {
    const auto version = last_versions.find(result.id);
    if (version == last_versions.end()) return;
    const ValueId input = inputs[version->second.input];
    if (usage[result.id].has_alias || usage[input].has_alias ||
        usage[input].last_step > result.step || !graph[input].packing.is_dense() ||
        !result.can_replace(graph, input))
      return;
    result.takes_over = input;
    outputs.push_back(version->second.output);
  });
  return outputs;
}

}  // namespace pliant::passes
