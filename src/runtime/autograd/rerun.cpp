#include "runtime/autograd/rerun.h"

#include "aten/arguments.h"
#include "aten/devices.h"
#include "aten/operator_call.h"
#include "aten/operators.h"
#include "aten/tensors.h"
#include "runtime/autograd/answers.h"
#include "runtime/autograd/nodes.h"

namespace pliant::runtime {
namespace {

at::Tensor unsaved(at::IntArrayRef sizes, ir::DType dtype, c10::Device device) {
  return aten::alias_of(without_data(c10::multiply_integers(sizes), aten::to_torch(dtype), device),
                        sizes, aten::dense_strides(sizes, ir::contiguous_order(sizes.size())), 0);
}

/// Calls the operator under autograd, and returns its results.
Tensors play(const ir::Gradient& call, const Tensors& all, at::IntArrayRef numbers) {
  const aten::OperatorCall op(call.op);
  if (!call.answer) return op.run(all, numbers);
  Stack stack = op.arguments(all, numbers);
  Answers answers(
      {{Answers::name_of(op.handle()), aten::fill_results(op.handle(), *call.answer, all)}});
  op.handle().callBoxed(stack);
  return aten::tensors_in(stack);
}

}  // namespace

void find_saved(ir::Gradient& call, const std::vector<std::vector<int64_t>>& sizes,
                const std::vector<bool>& needs, at::IntArrayRef numbers, Devices devices) {
  const DefaultState state;
  std::vector<c10::Storage> storages;
  std::vector<Edge> nodes;
  {
    Tensors all;
    for (size_t i = 0; i < call.tensors.size(); ++i) {
      all.push_back(unsaved(sizes[i], call.tensors[i].dtype, devices[call.tensors[i].device]));
      storages.push_back(all[i].storage());
      // A leaf would be held by the node that accumulates its gradient.
      if (i < call.operands && needs[i])
        torch::autograd::impl::set_gradient_edge(all[i], dead_end(all[i]));
    }
    for (const at::Tensor& result : play(call, all, numbers))
      nodes.push_back(torch::autograd::impl::gradient_edge(result));
  }
  for (size_t i = 0; i < storages.size(); ++i)
    call.tensors[i].is_saved = storages[i].use_count() > 1;
}

Tensors take_gradients(const ir::Gradient& call, const Tensors& operands, at::IntArrayRef numbers,
                       Devices devices, bool fills_with_zeros) {
  const DefaultState state;
  Tensors all;
  auto saved = operands.begin();
  at::IntArrayRef sizes = numbers.slice(call.numbers);
  for (const auto& [dtype, rank, device, is_saved] : call.tensors) {
    if (is_saved) {
      all.push_back(saved->is_inference() ? saved->clone() : aten::alias_of(*saved));
      ++saved;
    } else {
      all.push_back(unsaved(sizes.slice(0, rank), dtype, devices[device]));
      sizes = sizes.slice(rank);
    }
  }
  Tensors leaves;
  for (const size_t i : call.inputs) leaves.push_back(all[i].requires_grad_());
  const Tensors returned = play(call, all, numbers);
  Tensors results;
  for (const size_t i : call.outputs) results.push_back(returned[i]);

  Tensors found(leaves.size());
  if (call.autocast)
    aten::set_autocast(aten::kind_of(operands.back().device()), {true, *call.autocast});
  // At some sizes an op returns a constant.
  if (!leaves.empty() && std::ranges::all_of(results, &at::Tensor::requires_grad))
    found = torch::autograd::grad(results, leaves, {saved, operands.end()}, false, false, true);
  for (size_t k = 0; k < found.size(); ++k) {
    if (found[k].defined()) {
      found[k] = found[k].resolve_conj().resolve_neg();
    } else if (fills_with_zeros) {
      found[k] = at::zeros(leaves[k].sizes(), leaves[k].options());
    }
  }
  return found;
}

at::Tensor packed(const at::Tensor& gradient) {
  return gradient.is_non_overlapping_and_dense() ? gradient : gradient.contiguous();
}

Tensors run_gradient(const ir::Gradient& call, const Tensors& operands, at::IntArrayRef numbers,
                     Devices devices) {
  Tensors results = take_gradients(call, operands, numbers, devices, true);
  for (at::Tensor& result : results) result = packed(result.to_dense());
  return results;
}

}  // namespace pliant::runtime
