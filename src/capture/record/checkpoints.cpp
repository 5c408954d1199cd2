#include "capture/record/checkpoints.h"

#include "capture/record/recorder.h"

namespace pliant::capture {

void Checkpoints::begin() {
  const ir::Graph& graph = recorder_.builder().graph();
  open_.push_back({graph.nodes.size(), static_cast<ir::ValueId>(graph.values.size())});
}

void Checkpoints::end(const Tensors& results, bool repeats_draws, bool keeps_products) {
  const size_t first = open_.back().first_node;
  open_.pop_back();
  ended_.push_back({{first, recorder_.builder().graph().nodes.size()}, keeps_products});
  if (!repeats_draws && recorder_.builder().draws_since(first))
    throw Refusal("a checkpoint draws random numbers, and does not preserve the generator");

  if (is_open() || !recorder_.assumptions().unread_checkpoints || recorder_.facts().is_distributed)
    return;
  Tensors kept;
  for (const at::Tensor& result : results) {
    if (const Traced* traced = Traced::of(result)) kept.push_back(traced->example());
  }
  recorder_.examples().release(kept);
}

}  // namespace pliant::capture
