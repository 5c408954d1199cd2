// The whole way from a graph to something that runs: passes, plan, code.
#pragma once

#include "passes/pipeline.h"
#include "runtime/executor/executor.h"

namespace pliant::runtime {

struct CompileOptions {
  passes::Options passes;  // with `verify`, the plan is verified too
  kernel::SharedCosts costs = std::make_shared<kernel::Costs>();
};

struct CompiledGraph {
  CompiledGraph(ir::Graph captured, const plan::Interface& interface,
                const backend::Backends& backends, const CompileOptions& options);

  ir::Graph graph;  // after the passes. Nothing reads it as the plan runs.
  Executor executor;
};

}  // namespace pliant::runtime
