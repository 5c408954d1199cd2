// What a capture hands to the runtime.
#pragma once

#include "backend/backend.h"
#include "passes/partition.h"
#include "runtime/autograd/stage.h"
#include "runtime/autograd/tape.h"

namespace pliant::runtime {

/// How to make a tensor that the caller gets to see.
struct OutputSpec {
  enum class Kind : uint8_t {
    Input,         // the caller's own tensor
    Output,        // an output of the plan
    AliasOfInput,  // these two share memory with it, and are strangers to it in autograd
    AliasOfOutput,
    View,     // an autograd view of an earlier result
    Sharded,  // a wrapper of an earlier result
  };
  Kind kind;
  size_t index;
  // For an alias or a view. The offset counts from the start of the input or output behind it.
  ir::Sizes sizes;
  ir::Affine layout;
  Link history;
  bool is_inference = false;
  torch::autograd::CreationMeta creation = torch::autograd::CreationMeta::DEFAULT;  // of a view
  /// If it has a version counter of its own, as `.data` has: the first output spec with that
  /// counter.
  std::optional<size_t> counts_with;
  ShardingPtr sharding;
};

/// What a tensor input must be, besides what its value in the graph says.
struct InputKind {
  c10::DispatchKeySet keys;
  bool requires_grad;
  c10::Device device;
};

struct Trace {
  backend::Backends backends;
  std::optional<c10::Device> current_gpu;  // when it was captured, if it uses one
  passes::JointGraph joint;
  std::string canonical_text;  // of the forward
  std::string sharded_text;    // the same before its sharded tensors are cut up, if it has any
  std::vector<InputKind> inputs;
  std::vector<ir::Expr> number_inputs;
  bool omits_branches = false;  // of entry conditions: some calls that meet them take another path
  /// Whether a write could tell if a reshape has given a view or a copy.
  bool aliases_by_strides = false;
  bool conforms = false;  // as in Plan

  std::vector<OutputSpec> output_specs;
  std::vector<ir::Expr> number_results;
  struct Store {
    size_t input, output;
    bool bumps_version;
    Link history;
  };
  std::vector<Store> stores;  // new contents for inputs

  std::vector<BackwardStage> stages;
  Tape tape;
};

}  // namespace pliant::runtime
