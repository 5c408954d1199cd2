// A backward that the program runs inside the call. Its ops are recorded like any others, so the
// plan that results is a forward alone.
#pragma once

#include "capture/autograd/stages.h"

namespace pliant::capture {

class InnerBackward {
 public:
  /// With no targets, they are the leaves and the inputs that the outputs lead to.
  InnerBackward(Recorder& recorder, const Tensors& outputs, Tensors targets);

  [[nodiscard]] const Tensors& targets() const { return targets_; }
  /// The inputs that the outputs lead to. It goes no further, though eager's might.
  [[nodiscard]] const Tensors& inputs() const { return inputs_; }

  /// The gradient of each target, or an undefined tensor. The front end must not hold its own lock.
  Tensors run(const Tensors& tangents, bool retains_graph, bool creates_graph);

 private:
  /// The nodes from which a target can be reached, which are those that the engine runs.
  [[nodiscard]] std::vector<runtime::NodePtr> nodes_on_the_way(const std::vector<Edge>& ends) const;

  Recorder& recorder_;
  std::vector<Edge> roots_;
  Tensors targets_;
  Tensors inputs_;
  std::vector<Edge> input_edges_;
  std::unordered_map<const torch::autograd::Node*, std::vector<runtime::NodePtr>> callers_;
};

}  // namespace pliant::capture
