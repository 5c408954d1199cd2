// How the backward of a trace is cut into autograd nodes.
#pragma once

#include "ir/graph.h"
#include "runtime/autograd/sharding.h"

namespace pliant::runtime {

/// Where a gradient goes: to an input of the trace, or to a gradient input of a stage.
struct Link {
  enum class Kind : uint8_t { None, Input, Stage };
  Kind kind = Kind::None;
  size_t index = 0;
  size_t grad_input = 0;
  // If the gradient is a sharded tensor.
  ShardingPtr sharding;
  ir::Order order;
  std::vector<size_t> broadcast;  // dimensions that must have stride 0, as they do in eager
};

/// One autograd node. The backward is cut wherever eager's could be seen to be: at the user's own
/// code, and between the parts that different results reach. So hooks fire, gradients are absent
/// and saved tensors are freed just when they would be in eager.
struct BackwardStage {
  struct GradInput {
    ir::DType dtype;
    c10::Device device;
    ir::Sizes sizes;
    ShardingPtr sharding;  // that a sharded gradient is expected to have
  };
  /// A user backward has an empty one for each result that is no tensor.
  std::vector<std::optional<GradInput>> grad_inputs;
  std::vector<Link> exits;  // to earlier stages
  bool is_user_backward = false;
  bool is_hook = false;  // a user backward that stands in the way of one gradient
  /// Whether each forward makes eager's own nodes for it: for a custom operator, for a sparse
  /// gradient, or for the caller's saved-tensor hooks.
  bool is_made_by_forward = false;
  /// Whether it stands for nodes that a `backward()` inside the call has freed. Running it raises,
  /// as in eager.
  bool is_spent = false;
  size_t index = 0;  // among the user backwards, or among the joint graph's subgraphs
};

}  // namespace pliant::runtime
