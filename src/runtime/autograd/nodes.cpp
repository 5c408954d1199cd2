#include "runtime/autograd/nodes.h"

namespace pliant::runtime {
namespace {

class Passage final : public torch::autograd::Node {
  [[nodiscard]] std::string name() const override { return "PliantBackward"; }
  Tensors apply(Tensors&& gradients) override { return std::move(gradients); }
};

}  // namespace

NodePtr junction() { return aten::make_node<Passage>(); }

Edge dead_end(const at::Tensor& tensor) {
  const NodePtr node = junction();
  node->add_next_edge({});
  return {node, node->add_input_metadata(tensor)};
}

Edge passage(const Edge& like, const Edge& next) {
  const torch::autograd::InputMetadata& takes = like.function->input_metadata(like.input_nr);
  const NodePtr node = junction();
  node->add_input_metadata(takes.options(), takes.shape_as_dim_vector(), takes.is_tensor_subclass(),
                           false, takes.grad_dtype());
  node->add_next_edge(next);
  return {node, 0};
}

Tensors run_between(const std::vector<Edge>& roots, const Tensors& tangents,
                    const std::vector<Edge>& exits, bool create_graph) {
  if (exits.empty()) return {};
  return torch::autograd::Engine::get_default_engine().execute(roots, tangents, create_graph,
                                                               create_graph, false, exits);
}

void UserBackward::bind(std::string name, Function function, const Tensors& saved) {
  name_ = std::move(name);
  function_ = std::make_shared<const Function>(std::move(function));
  for (const at::Tensor& tensor : saved)
    saved_.emplace_back(tensor, tensor.defined() && tensor.grad_fn().get() == this);
}

void UserBackward::release_variables() {
  std::shared_ptr<const Function> dropped;  // after the lock, since that may take the front end's
  const std::lock_guard lock(mutex_);
  dropped.swap(function_);
  saved_.clear();
}

Tensors UserBackward::apply(Tensors&& gradients) {
  std::shared_ptr<const Function> function;
  Tensors saved;
  {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(function_ != nullptr, torch::autograd::ERR_BACKWARD_TWICE);
    function = function_;
    for (const torch::autograd::SavedVariable& variable : saved_)
      saved.push_back(variable.unpack(getptr()));
  }
  return (*function)(*this, gradients, saved);
}

}  // namespace pliant::runtime
