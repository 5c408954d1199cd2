// What the proof asks about a joint graph, whichever rows are left out of it.
#pragma once

#include <bitset>

#include "passes/partition.h"

namespace pliant::passes::padding {

/// The operands of `pliant::_attention`, with a mask. Its backward has the gradient before these.
enum AttentionOperand : uint8_t { kQuery, kKey, kValue, kMask };
bool is_masked_attention(const ir::Node& node);
bool is_masked_attention_backward(const ir::Node& node);

/// Its op, and the user's line.
std::string describe(const ir::Node& node);

class Survey {
 public:
  explicit Survey(const JointGraph& joint);

  const JointGraph& joint;
  const ir::Graph& graph;

  [[nodiscard]] size_t position(ir::ValueId id) const { return producers_[id]; }
  [[nodiscard]] const ir::Node& producer(ir::ValueId id) const { return graph.nodes[position(id)]; }
  /// Whether anything comes of the node at this position.
  [[nodiscard]] bool matters(size_t position) const { return matters_[position]; }
  /// Whether it depends on a gradient that a backward receives.
  [[nodiscard]] bool is_gradient(ir::ValueId id) const { return is_gradient_[id]; }
  /// False if it is only broadcast along this dimension.
  [[nodiscard]] bool varies(ir::ValueId id, int dim) const { return varying_[id][dim]; }

  /// The Map that makes a value, if it has this op.
  [[nodiscard]] const ir::Node* made_by(ir::ValueId id, ir::PointOp op) const;
  /// What a value is a copy, a cast or a broadcast of. Each element keeps its coordinates.
  [[nodiscard]] ir::ValueId origin(ir::ValueId id) const;
  /// Likewise, through any view.
  [[nodiscard]] ir::ValueId root(ir::ValueId id) const;
  /// The number, if it is one constant everywhere.
  [[nodiscard]] std::optional<double> literal(ir::ValueId id) const;
  /// If it is `x - max(x)` along some dimensions, that maximum.
  [[nodiscard]] ir::ValueId peak_behind(ir::ValueId id) const;

 private:
  [[nodiscard]] std::bitset<ir::kMaxRank> varying(const ir::Node& node, ir::ValueId id) const;

  std::vector<int> producers_;
  std::vector<bool> matters_;
  std::vector<bool> is_gradient_;
  std::vector<std::bitset<ir::kMaxRank>> varying_;
};

}  // namespace pliant::passes::padding
