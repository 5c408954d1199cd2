#pragma once

#include "passes/in_place.h"
#include "plan/plan.h"

namespace pliant::plan {

/// What the caller of a plan passes and reads, besides tensors.
struct Interface {
  std::vector<ir::Expr> given;    // symbols whose values the caller passes
  std::vector<ir::Expr> reports;  // expressions whose values the caller reads afterwards
  bool conforms = false;          // as in Plan
  std::vector<passes::WrittenInput> written;
};

/// What a plan may ask of the back end of a device.
struct Capabilities {
  bool epilogues = false;  // running a loop on the parts of a matrix product as they are made
};

/// Schedules a graph that `passes::optimize` has given, and numbers its slots and registers.
[[nodiscard]] Plan make_plan(const ir::Graph& graph, const Interface& interface,
                             const ir::ByDevice<Capabilities>& capabilities);

}  // namespace pliant::plan
