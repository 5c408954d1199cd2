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

}  // namespace

CompiledGraph::CompiledGraph(ir::Graph captured, const plan::Interface& interface,
                             const backend::Backend& backend, const CompileOptions& options)
    : graph(passes::optimize(std::move(captured), interface.written, options.passes)),
      executor(
          inspected(make_plan(graph, interface, backend.capabilities()), options.passes.verify),
          backend, options.costs) {}

}  // namespace pliant::runtime
