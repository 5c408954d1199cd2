// Takes any bytes as far as loading takes them without torch: to a plan, and to machine code.
#pragma once

#include <set>

#include "format/describe.h"
#include "format/program.h"
#include "jit/jit.h"
#include "passes/padding/padding.h"
#include "passes/pipeline.h"
#include "plan/planner.h"

namespace pliant::format {

constexpr const char* kVersion1File = PLIANT_TESTS "/format/version1.pliant";

inline void compile(const Trace& trace) {
  plan::Interface interface{.reports = trace.numbers};
  for (const NumberInput& input : trace.number_inputs) interface.given.push_back(input.symbol);
  passes::JointGraph joint{trace.graph, trace.graph.nodes.size(),
                           trace.graph.scope->symbols().size()};
  for (const Store& store : trace.stores) {
    interface.written.push_back({store.input, store.output});
    joint.overwritten.push_back(trace.graph.inputs()[store.input]);
  }
  if (passes::may_have_padding(joint.graph)) joint = passes::drop_padding(joint, false).joint;
  const plan::Plan plan = make_plan(passes::optimize(joint.graph, interface.written, {}), interface,
                                    {{.epilogues = true}, {}});
  static std::set<std::string> seen;
  for (const plan::Step& step : plan.steps) {
    const auto* launch = std::get_if<plan::Launch>(&step.work);
    if (launch == nullptr) continue;
    for (const plan::Launch::LoopNest& nest : launch->nests) {
      if (seen.insert(kernel::to_string(nest.body)).second) jit::compile(nest.body, {});
    }
  }
}

/// Returns whether they are a model. Anything but that or an exception is a fault.
inline bool exercise(const ir::Bytes& program) {
  std::optional<File> file;
  try {
    file = {kVersion, 0, decode(program, 1 << 20)};
  } catch (const Invalid&) {
    return false;
  }
  try {
    describe(*file);
    std::ranges::for_each(file->model.traces, compile);
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace pliant::format
