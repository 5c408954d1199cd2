// Cuts the autograd graph that a capture built into stages, and traces the backward of each.
#pragma once

#include "capture/autograd/taping.h"
#include "runtime/trace.h"

namespace pliant::capture {

class Stages {
 public:
  explicit Stages(Recorder& recorder) : recorder_(recorder) {}

  /// Makes the history that a traced input has now lead to the real one's.
  void add_input(const at::Tensor& traced, size_t index);
  /// Whether an input's history is still the one that it came with.
  [[nodiscard]] bool is_untouched(const at::Tensor& traced) const;

  /// The input whose history an edge stands for, if any.
  [[nodiscard]] std::optional<size_t> input_at(const Edge& edge) const;

  /// Notes nodes that a backward inside the call has run and freed, and the inputs behind them.
  void spend(const std::vector<runtime::NodePtr>& nodes, std::vector<Edge> inputs);
  [[nodiscard]] bool is_spent(const runtime::NodePtr& node) const { return spent_.contains(node); }

  using GradInputs = std::vector<std::optional<runtime::BackwardStage::GradInput>>;
  /// A node that is not to be traced, since the front end will run it. Returns the user backward's
  /// index.
  size_t add_user_backward(runtime::NodePtr node, GradInputs grad_inputs);
  /// Likewise for a node that is put in the way of this tensor's gradient. There is one for each
  /// edge.
  size_t add_hook(const at::Tensor& traced);

  /// Fills in the stages, the subgraphs and the tape. Returns the history of each root.
  std::vector<runtime::Link> trace(const Tensors& roots, runtime::Trace& trace);

 private:
  class Cutter;
  struct UserBackward {
    runtime::NodePtr node;
    GradInputs grad_inputs;
  };

  void cut_at_spent_nodes(const Tensors& roots);

  Recorder& recorder_;
  std::unordered_map<runtime::NodePtr, std::shared_ptr<const std::vector<Edge>>> spent_;
  std::unordered_map<Edge, size_t> inputs_;
  std::vector<UserBackward> user_backwards_;
  std::unordered_map<Edge, size_t> hooks_;
};

}  // namespace pliant::capture
