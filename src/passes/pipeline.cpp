#include "passes/pipeline.h"

#include "ir/dump.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/arrange.h"
#include "passes/fuse.h"
#include "passes/hoist.h"
#include "passes/legalize.h"
#include "passes/narrow.h"
#include "passes/overlap.h"
#include "passes/planes.h"
#include "passes/products.h"
#include "passes/reference.h"
#include "passes/reuse.h"
#include "passes/scatters.h"
#include "passes/simplify.h"

namespace pliant::passes {
namespace {

using ir::Graph;

/// Checks follow library calls and reads. Collectives may be waited for at the very end.
size_t first_that_cannot_miss(const Schedule& schedule, const Graph& graph) {
  if (std::ranges::any_of(graph.nodes, ir::communicates)) return schedule.size();
  const auto can_miss = [&](const auto& work) {
    const auto* unfused = std::get_if<Unfused>(&work);
    return unfused != nullptr && !is_product(graph.nodes[unfused->node]);
  };
  return std::find_if(schedule.rbegin(), schedule.rend(), can_miss).base() - schedule.begin();
}

}  // namespace

Graph optimize(Graph graph, std::span<const WrittenInput> written, const Options& options) {
  std::string shown;
  const auto check = [&](const std::string& name) {
    if (ir::is_dumping() && std::exchange(shown, to_string(graph)) != shown)
      ir::dump("graph after " + name, [&] { return shown; });
    try {
      if (options.verify) ir::verify(graph);
    } catch (const std::logic_error& error) {
      throw std::logic_error("after " + name + ": " + error.what());
    }
  };
  const auto run = [&](const char* name, const std::function<Graph(const Graph&)>& pass) {
    graph = pass(graph);
    check(name);
  };

  check("capture");
  if (!written.empty() && !options.reference) {
    run("hoist-reads", hoist_reads);
    run("write-inputs-in-place", [&](const Graph& g) { return write_inputs_in_place(g, written); });
  }
  run("simplify", simplify);
  run("skip-repeated-heads", skip_repeated_heads);
  run("narrow-to-slices", narrow_to_slices);
  run("skip-widened-weights", skip_widened_weights);
  run("chain-scatters", chain_scatters);
  run("keep-planes", keep_planes);
  // A pass that changes which values are read goes above these two. They add the copies that keep
  // inputs, constants and outputs apart, and so must see the final readers. They do not mend a
  // layout that a pass has changed.
  run("copy-before-writes", copy_before_writes);
  run("insert-copies", insert_copies);
  // These only reorder and group.
  run("delay-readers", delay_readers);
  run("group-products", group_products);
  if (options.reference) run("lower-to-aten", lower_to_aten);
  return graph;
}

Scheduled schedule(const Graph& graph, std::span<const WrittenInput> written) {
  Schedule steps = fuse(graph);
  prepare_epilogues(steps, graph);
  const size_t first_certain = first_that_cannot_miss(steps, graph);
  std::vector<bool> in_place;
  for (const ir::ValueId id : graph.outputs) in_place.push_back(graph[id].lies_in >= 0);
  for (const size_t output : overwrite_inputs(steps, graph, written, first_certain))
    in_place[output] = true;
  reuse_operands(steps, graph);
  for (auto& step : steps) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel != nullptr && kernel->device == ir::Device::Gpu) arrange_for_gpu(*kernel);
  }
  ir::dump("schedule", [&] { return to_string(steps, graph); });
  return {std::move(steps), first_certain, std::move(in_place)};
}

}  // namespace pliant::passes
