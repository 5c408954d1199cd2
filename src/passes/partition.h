// Splits a graph that holds a forward and its backward.
#pragma once

#include "ir/graph.h"

namespace pliant::passes {

struct JointGraph {
  struct Span {
    size_t begin = 0, end = 0;
    [[nodiscard]] bool contains(size_t i) const { return begin <= i && i < end; }
  };
  /// A part of the backward, which runs as one autograd node.
  struct Subgraph {
    Span nodes, symbols;
    std::vector<ir::ValueId> tangents;   // the gradients that it receives; each is an Input
    std::vector<ir::ValueId> gradients;  // those that it yields, with kNoValue for none
    /// The values that eager's nodes save. Some are there only for their sizes.
    std::vector<ir::ValueId> saved;
    bool keeps_saved = false;  // just those, and nothing in their place
    /// Of a subgraph that leaves out padding: what it needs of its gradients, or else eager's
    /// nodes must run, and the values from which `eager_forward` can make what those save.
    std::vector<ir::Check> premises;
    std::vector<ir::ValueId> seeds;
  };

  /// Nodes that the program wants computed again, not saved.
  struct Checkpoint {
    Span nodes;
    bool keeps_products = false;
  };

  ir::Graph graph;             // its outputs are the forward's
  size_t forward_nodes = 0;    // the subgraphs' nodes follow these
  size_t forward_symbols = 0;  // likewise
  std::vector<Subgraph> subgraphs;
  std::vector<ir::ValueId> overwritten;  // inputs whose memory the forward changes
  std::vector<Checkpoint> checkpoints;
  std::vector<ir::Expr> later_symbols;  // of the forward too, which a pass has declared
  /// The forward as it was captured, if some of the values that eager saves are no longer made.
  std::shared_ptr<const ir::Graph> eager_forward;
};

/// A tensor that is kept from a forward: an input, or one of its outputs and then saved values.
struct Kept {
  bool is_input;
  size_t index;
  ir::ValueId value;
};

/// Its inputs are the tangents and then the kept tensors. It may use any of the forward's symbols.
struct BackwardGraph {
  ir::Graph graph;
  std::vector<ir::ValueId> tangents;
  std::vector<ir::ValueId> gradients;
  std::vector<Kept> kept;
  std::vector<Kept> watched;  // eager saves these, so the caller may not change them, but no more
  std::vector<ir::ValueId> saved;
  std::shared_ptr<const ir::Graph> forward;
  /// The caller's tensors that only `recompute_saved` reads. They follow the kept ones there.
  std::vector<Kept> lent;
  bool has_premises = false;

  /// Whether `recompute_saved` takes this kept tensor.
  [[nodiscard]] bool is_eagers(const Kept& tensor) const {
    return tensor.value < std::ssize(forward->values);
  }
};

struct Partition {
  ir::Graph forward;
  std::vector<BackwardGraph> subgraphs;
};

/// Chooses by a minimum cut what each subgraph keeps and what it computes again. Of the tensors
/// that the caller can change, it keeps just those that eager would, so that the same changes are
/// errors.
[[nodiscard]] Partition partition(const JointGraph& joint);

/// The backward for some of the tangents and some of the gradients. What flows only from an absent
/// tangent is not computed, since zeros in its place could turn into NaN. Clears the entries of
/// `wanted` that get no gradient, and makes the rest the outputs.
[[nodiscard]] ir::Graph specialize_backward(const BackwardGraph& backward,
                                            const std::vector<bool>& present,
                                            std::vector<bool>& wanted);

/// A graph from the kept tensors to the other values that eager saves. `found` gets the forward's
/// name for each output. It leaves out those that cannot be had, on which no gradient depends.
[[nodiscard]] ir::Graph recompute_saved(const BackwardGraph& backward,
                                        std::vector<ir::ValueId>& found);

}  // namespace pliant::passes
