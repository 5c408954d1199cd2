// A rule turns one of ATen's ops into nodes of the graph, below autograd. Each file here has a
// table of them.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// A rule yields the op's results, or throws Decline to leave it a library call.
using Rule = std::function<void(OpCall&)>;
/// By name and overload (`max.dim`), or by name alone for every overload that has no `out`. The
/// rule for `add` also serves `add_`.
using Rules = std::unordered_map<std::string, Rule>;

void add_pointwise_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_view_rules(Rules& rules);
void add_movement_rules(Rules& rules);
void add_factory_rules(Rules& rules);
void add_index_rules(Rules& rules);
void add_loss_rules(Rules& rules);
void add_convolution_rules(Rules& rules);
void add_segment_rules(Rules& rules);

/// Null if the op has none.
const Rule* find_rule(const OpCall& call);

/// Runs the op on its examples, and records it by its rule or else as a library call.
Stack record_op(OpCall& call);

}  // namespace pliant::capture
