#include "runtime/executor/compile.h"

#include "ir/dump.h"
#include "plan/printer.h"
#include "plan/verifier.h"

namespace pliant::runtime {
namespace {

plan::Plan inspected(plan::Plan plan, bool verifies) {
  ir::dump("plan", [&] { return to_string(plan); });
  if (verifies) verify(plan);
  return plan;
}

ir::ByDevice<plan::Capabilities> capabilities_of(const backend::Backends& backends) {
  return {backends.cpu->capabilities(),
          backends.gpu != nullptr ? backends.gpu->capabilities() : plan::Capabilities()};
}

}  // namespace

CompiledGraph::CompiledGraph(ir::Graph captured, const plan::Interface& interface,
                             const backend::Backends& backends, const CompileOptions& options)
    : graph(passes::optimize(std::move(captured), interface.written, options.passes)),
      executor(
          inspected(make_plan(graph, interface, capabilities_of(backends)), options.passes.verify),
          backends, options.costs) {}

}  // namespace pliant::runtime
