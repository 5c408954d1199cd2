#include "runtime/autograd/rerun.h"

#include "aten/tensors.h"
#include "runtime/autograd/answers.h"
#include "runtime/autograd/nodes.h"

namespace pliant::runtime {
namespace {

at::Tensor unsaved(at::IntArrayRef sizes, at::ScalarType type) {
  return alias_of(without_data(c10::multiply_integers(sizes), type), sizes,
                  dense_strides(sizes, ir::contiguous_order(sizes.size())), 0);
}

}  // namespace

Tensors Differentiated::play(const Tensors& all, at::IntArrayRef call_numbers) const {
  if (!answer) return call->run(all, call_numbers);
  torch::jit::Stack stack = call->arguments(all, call_numbers);
  Answers answers({{Answers::name_of(call->op()), answer->arguments(all, {})}});
  call->op().callBoxed(stack);
  Tensors results;
  for (const c10::IValue& value : stack)
    for_each_tensor(value, [&](const at::Tensor& x) { results.push_back(x); });
  return results;
}

void Differentiated::find_saved(const std::vector<std::vector<int64_t>>& sizes,
                                const std::vector<bool>& needs, at::IntArrayRef call_numbers) {
  const DefaultState state;
  std::vector<c10::Storage> storages;
  std::vector<torch::autograd::Edge> nodes;
  {
    Tensors all;
    for (size_t i = 0; i < tensors.size(); ++i) {
      storages.push_back(all.emplace_back(unsaved(sizes[i], tensors[i].dtype)).storage());
      // A leaf would be held by the node that accumulates its gradient.
      if (i < operands && needs[i])
        torch::autograd::impl::set_gradient_edge(all[i], dead_end(all[i]));
    }
    for (const at::Tensor& result : play(all, call_numbers))
      nodes.push_back(torch::autograd::impl::gradient_edge(result));
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].is_saved = storages[i].use_count() > 1;
}

Rerun::Rerun(std::shared_ptr<const Differentiated> op, std::vector<size_t> inputs,
             std::vector<size_t> outputs, at::ScalarType autocast)
    : op_(std::move(op)),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      autocast_(autocast) {
  why = op_->answer ? "it is torch's own derivative"
                    : "its derivative is taken by running torch's op again";
}

Tensors Rerun::gradients(const Tensors& operands, at::IntArrayRef numbers, bool fills) const {
  const DefaultState state;
  Tensors all;
  auto saved = operands.begin();
  at::IntArrayRef sizes = numbers.slice(op_->numbers);
  for (const auto& [dtype, rank, is_saved] : op_->tensors) {
    if (is_saved) {
      all.push_back(saved->is_inference() ? saved->clone() : alias_of(*saved));
      ++saved;
    } else {
      all.push_back(unsaved(sizes.slice(0, rank), dtype));
      sizes = sizes.slice(rank);
    }
  }
  Tensors leaves;
  for (const size_t i : inputs_) leaves.push_back(all[i].requires_grad_());
  const Tensors returned = op_->play(all, numbers);
  Tensors results;
  for (const size_t i : outputs_) results.push_back(returned[i]);

  Tensors found(leaves.size());
  if (autocast_ != at::ScalarType::Undefined) {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    at::autocast::set_autocast_dtype(at::kCPU, autocast_);
  }
  // At some sizes an op returns a constant.
  if (!leaves.empty() && std::ranges::all_of(results, &at::Tensor::requires_grad))
    found = torch::autograd::grad(results, leaves, {saved, operands.end()}, false, false, true);
  for (size_t k = 0; k < found.size(); ++k) {
    if (found[k].defined()) {
      found[k] = found[k].resolve_conj().resolve_neg();
    } else if (fills) {
      found[k] = at::zeros(leaves[k].sizes(), leaves[k].scalar_type());
    }
  }
  return found;
}

at::Tensor Rerun::packed(const at::Tensor& gradient) {
  return gradient.is_non_overlapping_and_dense() ? gradient : gradient.contiguous();
}

Tensors Rerun::run(Tensors operands, at::IntArrayRef numbers) const {
  Tensors results = gradients(operands, numbers, true);
  for (at::Tensor& result : results) result = packed(result.to_dense());
  return results;
}

std::string Rerun::print(std::span<const std::string> tensors,
                         std::span<const std::string> numbers) const {
  std::vector<std::string> names;
  size_t next = 0;
  for (const Differentiated::Tensor& tensor : op_->tensors)
    names.push_back(tensor.is_saved ? tensors[next++] : c10::toString(tensor.dtype));
  std::string text = "backward of " + op_->call->print(names, numbers);
  for (const std::string& result : std::span(names).subspan(op_->operands)) text += " " + result;
  for (const std::string& size : numbers.subspan(op_->numbers)) text += " " + size;
  for (size_t k = 0; k < outputs_.size(); ++k)
    text += c10::str(" d", outputs_[k], "=", tensors[next + k]);
  return c10::str(text, " for ", at::ArrayRef(inputs_),
                  autocast_ != at::ScalarType::Undefined ? c10::str(" in ", autocast_) : "");
}

}  // namespace pliant::runtime
