// Sends torch.distributed's own collectives through the exchange while a compiled function runs
// Python or a custom operator. At any other time these kernels only pass the call on.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "aten/keys.h"
#include "aten/operators.h"
#include "backend/backend.h"
#include "distributed/exchange.h"

namespace pliant::distributed {
namespace {

using Kind = Collective::Kind;

class Finished final : public c10d::Work {
 public:
  explicit Finished(Tensors results) : results_(std::move(results)) { finish(); }

  Tensors result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
};

struct Form {
  Kind kind;
  size_t input;  // its position. The outputs come first in every form.
  bool has_output_per_rank = false;
};

const std::unordered_map<std::string, Form>& forms() {
  static const std::unordered_map<std::string, Form> table = {
      {"c10d::allreduce_", {Kind::AllReduce, 0}},
      {"c10d::broadcast_", {Kind::Broadcast, 0}},
      {"c10d::allgather_", {Kind::AllGather, 1, true}},
      {"c10d::_allgather_base_", {Kind::AllGather, 1}},
      {"c10d::allgather_into_tensor_coalesced_", {Kind::AllGather, 1}},
      {"c10d::_reduce_scatter_base_", {Kind::ReduceScatter, 1}},
      {"c10d::reduce_scatter_tensor_coalesced_", {Kind::ReduceScatter, 1}},
      {"c10d::alltoall_base_", {Kind::AllToAll, 1}}};
  return table;
}

/// Appends the elements of a tensor that go with each rank, given its rows. None means equal parts.
bool add_splits(const at::Tensor& tensor, std::vector<int64_t> rows, int64_t ranks, Dims& splits) {
  if (tensor.dim() == 0 || !tensor.is_contiguous()) return false;
  if (rows.empty()) rows.assign(ranks, tensor.size(0) / ranks);
  if (std::ssize(rows) != ranks || c10::sum_integers(rows) != tensor.size(0) ||
      std::ranges::min(rows) < 0)
    return false;
  const int64_t row = c10::multiply_integers(tensor.sizes().slice(1));
  for (const int64_t count : rows) splits.push_back(count * row);
  return true;
}

/// Whether `whole` has the shape of that many of `part`, joined along their first dimension.
bool joins(const at::Tensor& whole, int64_t count, const at::Tensor& part) {
  return part.dim() > 0 && whole.dim() > 0 && whole.size(0) == count * part.size(0) &&
         whole.sizes().slice(1) == part.sizes().slice(1);
}

/// Does the collective, unless it is one that torch must do, or must refuse.
bool exchange_tensors(const Form& form, const c10::FunctionSchema& schema,
                      at::ArrayRef<c10::IValue> arguments) {
  const Tensors outputs = aten::tensors_in(arguments[0]);
  const Tensors inputs = aten::tensors_in(arguments[form.input]);
  const auto is_usual = [&](const at::Tensor& x) {
    return aten::is_plain(x) && x.is_cpu() && x.device() == inputs[0].device() &&
           x.scalar_type() == inputs[0].scalar_type() && x.sizes() == outputs[0].sizes();
  };
  if (inputs.size() != 1 || !aten::is_plain(inputs[0])) return false;
  const Group group(arguments[form.input + 1].toCustomClass<c10d::ProcessGroup>());
  if (std::ssize(outputs) != (form.has_output_per_rank ? group.size : 1) ||
      !std::ranges::all_of(outputs, is_usual))
    return false;

  const c10::IValue& option = arguments[form.input + 2];
  const at::Tensor& input = inputs[0];
  Collective what{form.kind};
  Dims splits;
  bool is_valid = true;
  if (form.kind == Kind::AllGather) {
    is_valid = form.has_output_per_rank ? outputs[0].sizes() == input.sizes()
                                        : joins(outputs[0], group.size, input);
  } else if (form.kind == Kind::Broadcast) {
    what.argument = option.toInt();
    is_valid = what.argument >= 0 && what.argument < group.size && arguments[3].toInt() == 0;
  } else if (form.kind == Kind::AllToAll) {
    is_valid = add_splits(outputs[0], option.toIntVector(), group.size, splits) &&
               add_splits(input, arguments[4].toIntVector(), group.size, splits) &&
               splits[group.rank] == splits[group.size + group.rank];
  } else {
    what.argument = option.toCustomClass<c10d::ReduceOp>()->op_;
    is_valid = what.argument < c10d::ReduceOp::PREMUL_SUM &&
               (form.kind == Kind::AllReduce || joins(input, group.size, outputs[0]));
  }
  if (!is_valid) return false;

  const std::optional<int> limit = schema.argumentIndexWithName("timeout");
  const Timeout timeout = limit ? Timeout(arguments[*limit].toInt()) : kGroupTimeout;
  const aten::BelowAutograd below;
  const at::Tensor result = exchange(what, group, input.reshape(-1), splits, timeout).view(-1);
  for (int64_t i = 0, each = outputs[0].numel(); i < std::ssize(outputs); ++i)
    outputs[i].copy_(result.narrow(0, i * each, each).view(outputs[i].sizes()));
  return true;
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (is_open()) {
    const size_t count = op.schema().arguments().size();
    const auto form = forms().find(op.schema().name());
    if (form != forms().end() &&
        exchange_tensors(form->second, op.schema(), torch::jit::last(*stack, count))) {
      const c10::IValue outputs = torch::jit::pop(*stack, count)[0];
      if (op.schema().returns().size() == 2) stack->push_back(outputs);
      stack->emplace_back(
          c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<Finished>(aten::tensors_in(outputs))));
      return;
    }
    make_way(op.schema().name());
  }
  aten::call_device_kernel(op, keys, stack);
}

}  // namespace

// Every call passes this key, and torch gives these operators no kernel for it.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {  // NOLINT: torch's registration macro
  for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && op.name != "c10d::check_for_nan")
      m.impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&intercept>());
  }
}

}  // namespace pliant::distributed
