#pragma once

#include <map>

#include "runtime/executor/compile.h"
#include "runtime/trace.h"

namespace pliant::runtime {

/// The backward of a trace. Each subgraph has a plan for each pattern of present tangents and
/// wanted gradients.
class Backward : public std::enable_shared_from_this<Backward> {
 public:
  Backward(std::vector<passes::BackwardGraph> subgraphs, std::vector<BackwardStage> stages,
           Tape tape, std::vector<ir::Expr> forward_symbols, const backend::Backends& backends,
           CompileOptions options);

  /// What it needs to know of each forward: the symbols, and then the sizes of the gradient inputs.
  [[nodiscard]] std::vector<ir::Expr> numbers() const;

  /// A run of the forward plan.
  struct Forward {
    std::shared_ptr<const std::vector<int64_t>> numbers;  // the values of `numbers()`
    std::function<at::Tensor(size_t)> output;
    /// The edge by which a later stage comes to a gradient input. It may change an input's history.
    std::function<Edge(const Link&, const NodePtr&)> edge_to;
  };

  /// Makes the node of each stage. That of a custom operator may run the front end's code.
  [[nodiscard]] std::vector<NodePtr> connect(Inputs inputs, const Forward& forward) const;

  [[nodiscard]] const std::vector<BackwardStage>& stages() const { return stages_; }
  /// A subgraph's plan for all tangents and all gradients.
  [[nodiscard]] const CompiledGraph& whole(size_t subgraph) const;

 private:
  class Node;
  struct Rebuilder;
  struct Variant {
    Variant(const passes::BackwardGraph& subgraph, const std::vector<bool>& present,
            std::vector<bool> wanted, const Backward& of)
        : yields(std::move(wanted)),
          compiled(specialize_backward(subgraph, present, yields), of.interface_, of.backends_,
                   of.options_) {}
    std::vector<bool> yields;
    CompiledGraph compiled;
  };
  const Variant& variant(size_t subgraph, const std::vector<bool>& present,
                         const std::vector<bool>& wanted) const;
  const Rebuilder& rebuilder(size_t stage) const;

  /// `tensors` are the tangents and then what was kept. A gradient that is not wanted, or that no
  /// tangent reaches, is undefined. There is nothing if a premise of the subgraph fails.
  [[nodiscard]] std::optional<Tensors> run(size_t subgraph, Tensors tensors,
                                           at::IntArrayRef numbers,
                                           const std::vector<bool>& wanted) const;
  /// Makes eager's nodes for a stage, and returns the edges that lead into them.
  [[nodiscard]] std::vector<Edge> eagers_nodes(size_t stage, Inputs inputs, const Forward& forward,
                                               std::vector<Edge> exits) const;

  std::vector<passes::BackwardGraph> subgraphs_;
  std::vector<BackwardStage> stages_;
  Tape tape_;
  plan::Interface interface_;
  backend::Backends backends_;
  CompileOptions options_;
  mutable std::mutex mutex_;
  mutable std::map<std::tuple<size_t, std::vector<bool>, std::vector<bool>>, Variant> variants_;
  mutable std::vector<std::shared_ptr<const Rebuilder>> rebuilders_;  // by stage, made on demand
};

}  // namespace pliant::runtime
