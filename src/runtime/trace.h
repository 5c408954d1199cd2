// What a capture hands to the runtime.
#pragma once

#include "passes/partition.h"
#include "runtime/sharding.h"
#include "runtime/tape.h"

namespace pliant::runtime {

/// Where a gradient goes: to an input of the trace, or to an entrance of a stage.
struct Link {
  enum class Kind : uint8_t { None, Input, Stage };
  Kind kind = Kind::None;
  size_t index = 0;
  size_t entrance = 0;
  // If the gradient is a global tensor.
  ShardingPtr sharding;
  ir::Order order;
};

/// One autograd node. The backward is cut wherever eager's could be seen to be: at the user's own
/// code, and between the parts that different results reach. So hooks fire, gradients are absent
/// and saved tensors are freed just when they would be in eager.
struct Stage {
  struct Entrance {
    ir::DType dtype;
    ir::Sizes sizes;
    ShardingPtr sharding;  // that a global gradient is expected to have
  };
  std::vector<std::optional<Entrance>>
      entrances;            // a callout has one for a result that is no tensor
  std::vector<Link> exits;  // to earlier stages
  bool is_callout = false;
  bool is_spent = false;  // a callout that is never bound, for a backward that the call has run
  size_t index = 0;       // among the callouts, or among the joint graph's segments
};

/// How to make a tensor that the caller gets to see.
struct Handout {
  enum class Kind : uint8_t {
    Input,         // the caller's own tensor
    Output,        // an output of the plan
    AliasOfInput,  // these two share memory with it, and are strangers to it in autograd
    AliasOfOutput,
    View,    // an autograd view of an earlier handout
    Global,  // a wrapper of an earlier handout
  };
  Kind kind;
  size_t index;
  // For an alias or a view. The offset counts from the start of the input or output behind it.
  ir::Sizes sizes;
  ir::Affine layout;
  Link history;
  bool is_inference = false;
  ShardingPtr sharding;
};

/// What a tensor input must be, besides what its value in the graph says.
struct InputKind {
  c10::DispatchKeySet keys;
  bool requires_grad;
};

struct Trace {
  passes::JointGraph joint;
  std::string canonical_text;  // of the forward
  std::string global_text;     // the same before its global tensors are cut up, if it has any
  std::vector<InputKind> inputs;
  std::vector<ir::Expr> number_inputs;

  std::vector<Handout> handouts;
  std::vector<ir::Expr> number_results;
  struct Store {
    size_t input, output;
    bool bumps_version;
    Link history;
  };
  std::vector<Store> stores;  // new contents for inputs

  std::vector<Stage> stages;
  Tape tape;
};

}  // namespace pliant::runtime
