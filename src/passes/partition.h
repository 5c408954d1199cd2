// Splits a graph that holds a forward and its backward into the two.
#pragma once

#include "ir/graph.h"

namespace pliant::passes {

struct JointGraph {
  ir::Graph graph;                       // its outputs are the forward's
  size_t forward_nodes = 0;              // the backward's nodes follow these
  size_t forward_symbols = 0;            // likewise
  std::vector<ir::ValueId> tangents;     // the gradients that backward receives; each is an Input
  std::vector<ir::ValueId> gradients;    // those that it yields, with kNoValue for none
  std::vector<ir::ValueId> overwritten;  // inputs whose memory the forward changes
};

/// The backward's inputs are the tangents and then the forward's saved values. It may use any of
/// the forward's symbols.
struct Partition {
  ir::Graph forward;
  ir::Graph backward;
  std::vector<ir::ValueId> tangents;
  std::vector<ir::ValueId> gradients;
};

/// Saves what eager would save: each forward value that the backward reads, other than views and
/// constants, which it makes again.
[[nodiscard]] Partition partition(const JointGraph& joint);

/// The backward for some of the tangents and some of the gradients. What flows only from an absent
/// tangent is not computed, since zeros in its place could turn into NaN. Clears the entries of
/// `wanted` that get no gradient, and makes the rest the outputs.
[[nodiscard]] ir::Graph specialize_backward(const Partition& partition,
                                            const std::vector<bool>& present,
                                            std::vector<bool>& wanted);

}  // namespace pliant::passes
