// Small autograd nodes, and a way to run part of a graph.
#pragma once

#include "aten/releases.h"

namespace pliant::runtime {

using torch::autograd::Edge;
using NodePtr = aten::NodePtr<>;

/// An edge to a new node that takes the same gradients as `like`, and passes them on to `next`.
Edge passage(const Edge& like, const Edge& next = {});

/// An edge to a new node that takes the gradients of a tensor, and drops them.
Edge dead_end(const at::Tensor& tensor);

/// A node with no gradient inputs or edges yet, that passes each gradient on to the edge of its
/// position.
NodePtr junction();

/// The gradients that reach the exits, which must be passages, with undefined ones for the rest.
/// The nodes on the way free what they have saved, unless it creates a graph.
Tensors run_between(const std::vector<Edge>& roots, const Tensors& tangents,
                    const std::vector<Edge>& exits, bool create_graph);

/// A node whose backward is the user's own code, such as a hook. The front end binds that after
/// each run.
class UserBackward final : public torch::autograd::Node {
 public:
  using Function =
      std::function<Tensors(const UserBackward&, const Tensors& gradients, const Tensors& saved)>;

  void bind(std::string name, Function function, const Tensors& saved);
  [[nodiscard]] std::string name() const override { return name_; }
  /// The function goes too: it may hold a tensor that holds this node.
  void release_variables() override;

 private:
  Tensors apply(Tensors&& gradients) override;

  std::string name_ = "PliantBackward";
  std::shared_ptr<const Function> function_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace pliant::runtime
