// Runs a model on the real tokens of a padded batch alone. See docs/padding.md.
#pragma once

#include "passes/partition.h"

namespace pliant::passes {

struct DroppedPadding {
  JointGraph joint;
  /// For each batch that is packed: how many tokens a call computes, and how many it is given.
  std::vector<ir::Expr> counts;
  std::string account;  // what is dropped, or what prevents it
};

/// Whether the graph has what `drop_padding` looks for. It is quick.
[[nodiscard]] bool may_have_padding(const ir::Graph& graph);

/// With `zero_padding`, results that show padded positions have zeros there.
[[nodiscard]] DroppedPadding drop_padding(JointGraph joint, bool zero_padding);

}  // namespace pliant::passes
