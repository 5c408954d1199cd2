#include "capture/autograd/inner_backward.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "capture/autograd/autograd.h"

namespace pliant::capture {

using runtime::NodePtr;
using torch::autograd::Node;
using torch::autograd::impl::gradient_edge;

namespace {

// The backward of an autograd.Function is the user's code, and gets none of the liberties that are
// taken with torch's formulas.
struct EnterProgram final : torch::autograd::FunctionPreHook {
  explicit EnterProgram(Facts& facts) : facts(facts) {}
  Tensors operator()(const Tensors& gradients) override {
    facts.in_inner_backward = false;
    return gradients;
  }
  Facts& facts;
};

struct LeaveProgram final : torch::autograd::FunctionPostHook {
  explicit LeaveProgram(Facts& facts) : facts(facts) {}
  Tensors operator()(const Tensors& results, const Tensors& /*gradients*/) override {
    facts.in_inner_backward = true;
    return results;
  }
  Facts& facts;
};

bool is_written_in_python(Node& node) {
  const auto* slices = dynamic_cast<torch::autograd::CopySlices*>(&node);
  return aten::has_python_object(slices != nullptr && slices->fn ? *slices->fn : node);
}

}  // namespace

InnerBackward::InnerBackward(Recorder& recorder, const Tensors& outputs, Tensors targets)
    : recorder_(recorder), targets_(std::move(targets)) {
  for (const at::Tensor& tensor : targets_)
    TORCH_CHECK(tensor.requires_grad(), "a tensor to differentiate by requires no gradient");
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK(output.requires_grad(), "a tensor to differentiate requires no gradient");
    roots_.push_back(gradient_edge(output));
  }
  const bool finds_targets = targets_.empty();
  std::vector<Edge> pending = roots_;
  for (std::unordered_set<const Node*> seen; !pending.empty();) {
    const Edge edge = std::move(pending.back());
    pending.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
    if (const std::optional<size_t> input = recorder.autograd().stages.input_at(edge)) {
      inputs_.push_back(recorder.inputs().tensors()[*input].traced);
      input_edges_.push_back(edge);
      if (finds_targets) targets_.push_back(inputs_.back());
      continue;
    }
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(edge.function.get());
    if (leaf != nullptr && finds_targets) targets_.push_back(leaf->variable);
    for (const Edge& next : edge.function->next_edges()) {
      callers_[next.function.get()].push_back(edge.function);
      pending.push_back(next);
    }
  }
}

std::vector<NodePtr> InnerBackward::nodes_on_the_way(const std::vector<Edge>& ends) const {
  std::vector<NodePtr> nodes;
  std::unordered_set<const Node*> seen;
  const auto add_callers = [&](const Node* node) {
    const auto it = callers_.find(node);
    if (it == callers_.end()) return;
    std::ranges::copy_if(it->second, std::back_inserter(nodes),
                         [&](const NodePtr& caller) { return seen.insert(caller.get()).second; });
  };
  for (const Edge& end : ends) add_callers(end.function.get());
  for (size_t followed = 0; followed < nodes.size();) add_callers(nodes[followed++].get());
  return nodes;
}

Tensors InnerBackward::run(const Tensors& tangents, bool retains_graph, bool creates_graph) {
  if (targets_.empty()) return {};
  Facts& facts = recorder_.facts();
  std::vector<Edge> ends;
  for (const at::Tensor& target : targets_) ends.push_back(gradient_edge(target));
  const std::vector<NodePtr> nodes = nodes_on_the_way(ends);
  for (const NodePtr& node : nodes) {
    if (recorder_.autograd().stages.is_spent(node))
      throw Refusal("it runs the same backward twice");
    if (!is_written_in_python(*node)) continue;
    node->add_pre_hook(std::make_unique<EnterProgram>(facts));
    node->add_post_hook(std::make_unique<LeaveProgram>(facts));
  }
  if (!retains_graph) {
    recorder_.autograd().stages.spend(nodes, input_edges_);
    recorder_.inputs().forget_saved();
  }

  const bool was_inside = std::exchange(facts.in_inner_backward, true);
  const auto leave = c10::make_scope_exit([&] { facts.in_inner_backward = was_inside; });
  return torch::autograd::Engine::get_default_engine().execute(roots_, tangents, retains_graph,
                                                               creates_graph, false, ends);
}

}  // namespace pliant::capture
