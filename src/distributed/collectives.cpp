// Torch's functional collectives as nodes of the graph, with their derivatives.

#include "capture/autograd/derivative.h"
#include "capture/calls/library.h"
#include "distributed/exchange.h"
#include "distributed/transcript.h"

namespace pliant::distributed {
namespace {

using namespace capture;  // NOLINT(google-build-using-namespace)
using Kind = Collective::Kind;

struct Communication {
  Collective what;
  std::string group;
  Sizes splits;  // as in runtime::Request
};

Sizes result_sizes(Facts& facts, const Communication& op, Sizes sizes) {
  const int64_t ranks = Group::named(op.group).size;
  const Kind kind = op.what.kind;
  if (kind == Kind::Broadcast && (op.what.argument < 0 || op.what.argument >= ranks))
    throw Decline();
  if (kind == Kind::AllReduce || kind == Kind::Broadcast) return sizes;
  if (sizes.empty()) throw Decline();

  if (kind == Kind::AllGather) {
    sizes[0] = sizes[0] * ranks;
  } else if (kind == Kind::ReduceScatter) {
    facts.require(eq(mod(sizes[0], ranks), 0));
    sizes[0] = floordiv(sizes[0], ranks);
  } else {
    if (std::ssize(op.splits) != 2 * ranks) throw Decline();
    for (const Expr rows : op.splits) facts.require(ge(rows, 0));
    const auto middle = op.splits.begin() + ranks;
    facts.require(eq(std::accumulate(middle, op.splits.end(), Expr(0)), sizes[0]));
    sizes[0] = std::accumulate(op.splits.begin(), middle, Expr(0));
  }
  return facts.simplify(sizes);
}

/// What takes a result's gradient to the input's, where torch has a derivative.
Communication adjoint_of(Communication op) {
  const bool is_sum = op.what.argument == Collective::reduction("sum");
  const bool is_mean = op.what.argument == Collective::reduction("avg");
  const Kind kind = op.what.kind;
  if (kind == Kind::Broadcast || !(is_sum || (is_mean && kind == Kind::AllReduce)))
    throw Refusal("it needs the derivative of " + op.what.to_string() + ", which has none");
  if (kind == Kind::AllGather) op.what.kind = Kind::ReduceScatter;
  if (kind == Kind::ReduceScatter) op.what.kind = Kind::AllGather;
  std::ranges::rotate(op.splits, op.splits.begin() + std::ssize(op.splits) / 2);
  return op;
}

at::Tensor communicate(Recorder& recorder, const Communication& op, const at::Tensor& x) {
  if (recorder.checkpoints().is_open())
    throw Refusal("a checkpoint has a collective, which eager would send again in the backward");
  Facts& facts = recorder.facts();
  Traced& input = *Traced::of(x);
  if (is_opaque(dtype_of(input.example())))
    throw Refusal(c10::str("it communicates a tensor of ", x.scalar_type()));
  if (!x.is_cpu()) throw Refusal(c10::str("it communicates a tensor on ", x.device()));
  Sizes sizes;
  try {
    sizes = result_sizes(facts, op, input.read().sizes());
  } catch (const Decline&) {
    throw std::runtime_error(op.what.to_string() + " is given sizes or ranks that do not fit");
  }

  facts.is_distributed = true;
  recorder.builder().test_failures();  // eager would raise before it sends

  at::Tensor example;
  run_for_real(recorder, [&] {
    if (facts.traces_backward()) {
      example = at::ones(hints_of(sizes), input.example().options());
      return;
    }
    example =
        exchange(op.what, Group::named(op.group), input.example(), hints_of(op.splits)).clone();
  });
  const Val value = record_routine(
      recorder, "collective",
      ir::Library({ir::Communication{op.what, op.group}, "it is a collective"}, op.splits),
      {input.read()}, {example}, {sizes})[0];
  at::Tensor result = recorder.make_tensor(recorder.window_on(value), example);
  differentiate({x}, {result}, {}, [&recorder, op](const Tensors& gradients, auto&&, auto&&) {
    return Tensors{communicate(recorder, adjoint_of(op), gradients[0])};
  });
  return result;
}

std::optional<Communication> parse(const OpCall& call) {
  static const std::unordered_map<std::string, Kind> kinds = {
      {"all_reduce", Kind::AllReduce},
      {"all_gather_into_tensor", Kind::AllGather},
      {"reduce_scatter_tensor", Kind::ReduceScatter},
      {"broadcast", Kind::Broadcast},
      {"all_to_all_single", Kind::AllToAll}};
  const auto kind = kinds.find(call.name());
  if (kind == kinds.end() || !call.named("group_name").isString()) return std::nullopt;

  Communication op{{kind->second}, call.named("group_name").toStringRef()};
  if (const c10::IValue size = call.named("group_size");
      size.isInt() && size.toInt() != Group::named(op.group).size)
    return std::nullopt;
  if (const c10::IValue name = call.named("reduce_op"); name.isString()) {
    const std::optional<int64_t> reduction = Collective::reduction(name.toStringRef());
    if (!reduction) return std::nullopt;
    op.what.argument = *reduction;
  }
  if (op.what.kind == Kind::Broadcast) op.what.argument = call[1].toInt();
  if (op.what.kind == Kind::AllToAll) {
    op.splits = call.numbers(1);
    std::ranges::copy(call.numbers(2), std::back_inserter(op.splits));
  }
  return op;
}

Stack record_collective(OpCall& call) {
  if (call.name() == "wait_tensor") return {call[0]};  // a plan waits when it first reads
  const std::optional<Communication> op = parse(call);
  if (!op) throw Refusal(call.op.schema().name() + " is communication that cannot be captured");
  const at::Tensor& x = call.tensor(0);
  if (!call.is_in_place()) return {communicate(call.recorder, *op, x)};
  if (needs_gradient(x)) throw Refusal(call.name() + "_ writes to a tensor that needs a gradient");
  return {x.copy_(communicate(call.recorder, *op, x))};
}

class DistributedCapture final : public Transcript {
  Stack call_collective(OpCall& call) override { return record_collective(call); }
};

std::unique_ptr<Distribution> make_distribution() { return std::make_unique<DistributedCapture>(); }

[[maybe_unused]] const bool is_installed = (Distribution::make = make_distribution, true);

}  // namespace
}  // namespace pliant::distributed
