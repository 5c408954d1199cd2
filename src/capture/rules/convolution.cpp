// Convolution and pooling in float32 on the CPU, and batch norm with given statistics.

#include "capture/rules/convolution.h"

#include "capture/calls/result_sizes.h"
#include "capture/record/memory_format.h"
#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

/// Whether an operand makes eager's result channels-last. Guards keep the answer true.
bool is_channels_last(const OpCall& call, size_t i) {
  const Val x = call.value(i);
  if (x.rank() < 4 || x.rank() > 5) return false;
  guard_memory_format(call.traced(i));
  const ir::Order order = call.builder.order(x);
  const bool says_so =
      call.traced(i).example().suggest_memory_format() != at::MemoryFormat::Contiguous;
  if (order != ir::contiguous_order(x.rank()) &&
      !(says_so && order == channels_last_order(x.rank())))
    throw Decline();
  return says_so;
}

/// The order of eager's result, given the first operands.
ir::Order result_order(const OpCall& call, size_t operands) {
  const size_t rank = call.value(0).rank();
  bool is_last = false;
  for (size_t i = 0; i < operands; ++i) is_last |= is_channels_last(call, i);
  return is_last ? *channels_last_order(rank) : ir::contiguous_order(rank);
}

/// Likewise for a window, which takes float32 on the CPU.
ir::Order image_order(const OpCall& call, size_t operands) {
  for (size_t i = 0; i < operands; ++i) {
    const Val x = call.value(i);
    if (x.is_on_gpu() || x.dtype() != DType::F32 || (x.rank() != 3 && x.rank() != 4))
      throw Decline();
    if (x.rank() == 4) continue;
    // Torch makes one dimension two, and then asks for the format.
    guard_memory_format(call.traced(i));
    const at::Tensor& example = call.traced(i).example();
    const Recorder::Pause pause;
    if ((i == 0 ? example.contiguous() : example).unsqueeze(2).suggest_memory_format() !=
        at::MemoryFormat::Contiguous)
      throw Decline();
  }
  return result_order(call, operands);
}

/// An argument with a number for each dimension of an image, of which one may stand for all.
std::vector<int64_t> numbers(const OpCall& call, std::string_view name,
                             std::vector<int64_t> otherwise = {}) {
  const auto position = call.op.schema().argumentIndexWithName(name);
  const Sizes given = position ? call.numbers(*position) : Sizes();
  if (!std::ranges::all_of(given, &Expr::is_constant)) throw Decline();
  if (!given.empty()) otherwise.clear();
  std::ranges::transform(given, std::back_inserter(otherwise), &Expr::hint);
  otherwise.resize(call.value(0).rank() - 2, int64_t{otherwise.at(0)});
  return otherwise;
}

/// Only the batch may be empty. Eager has rules of its own for the rest.
Val slide(OpCall& call, ir::Convolution op, const std::vector<Val>& operands) {
  const Sizes sizes = call.facts.simplify(*predict_sizes(call)[0]);
  for (const Expr positions : std::span(sizes).subspan(2)) call.facts.require(gt(positions, 0));
  Expr has_elements = Expr::boolean(true);
  for (const Sizes& list : {operands[0].sizes(), operands.back().sizes()}) {
    for (const Expr size : std::span(list).subspan(1)) has_elements = has_elements && gt(size, 0);
  }
  if (!call.facts.guard(has_elements && gt(sizes[1], 0))) throw Decline();
  return call.builder.add(std::move(op), operands, DType::F32, sizes);
}

Val by_channel(Val numbers, const Sizes& sizes) {
  return numbers.builder->view(numbers, ir::IndexMap::following(sizes.size(), {1}), sizes);
}

void convolution(OpCall& call) {
  const Expr groups = call.number_of(call.named("groups"));
  if (call.named("transposed").toBool() || !groups.is_constant()) throw Decline();
  const ir::Order order = image_order(call, 2);
  const Val x = call.value(0);
  const Val weight = call.value(1);
  if (call.facts.guard(eq(x.sizes()[1], 0))) throw Decline();
  call.facts.require(eq(x.sizes()[1], weight.sizes()[1] * groups) &&
                     eq(mod(weight.sizes()[0], groups), 0));
  if (call.has(2)) call.facts.require(eq(call.value(2).sizes()[0], weight.sizes()[0]));
  const Val y = slide(
      call,
      {numbers(call, "stride"), numbers(call, "padding"), numbers(call, "dilation"), groups.hint()},
      {x, weight});
  call.yield(call.has(2) ? y + by_channel(call.value(2), y.sizes()) : y, order);
}

/// With the order of the result.
std::pair<Val, ir::Order> pool(OpCall& call, PointOp op) {
  if (call.value(0).rank() != 4) throw Decline();
  const ir::Order order = image_order(call, 1);
  const std::vector<int64_t> size = numbers(call, "kernel_size");
  const ir::Convolution window{numbers(call, "stride", size),
                               numbers(call, "padding"),
                               numbers(call, "dilation", {1}),
                               1,
                               op,
                               size};
  return {slide(call, window, {call.value(0)}), order};
}

/// Where every window has the same divisor.
void average_pool(OpCall& call) {
  const Sizes padding = call.numbers(3);
  const bool is_padded = std::ranges::count(padding, Expr(0)) != std::ssize(padding);
  if (call.named("ceil_mode").toBool() || !call.named("divisor_override").isNone() ||
      (is_padded && !call.named("count_include_pad").toBool()))
    throw Decline();
  const auto [total, order] = pool(call, PointOp::Add);
  const std::vector<int64_t> size = numbers(call, "kernel_size");
  call.yield(total / total.like(Expr(size[0] * size[1])), order);
}

}  // namespace

void record_max_pool(OpCall& call) {
  const auto [greatest, order] = pool(call, PointOp::Max);
  call.yield(greatest, order);
}

void record_batch_norm(OpCall& call) {
  enum : uint8_t { kWeight = 1, kBias, kMean, kVariance, kTraining, kMomentum, kEpsilon };
  const Val input = call.value(0);
  if (call[kTraining].toBool() || input.is_on_gpu() || input.rank() < 2 || !call.has(kMean) ||
      !call.has(kVariance))
    throw Decline();
  if (input.rank() < 4) require_usual_order(input);
  const ir::Order order = result_order(call, 1);
  const Val x = input.to(math_type(input.dtype()));
  const auto operand = [&](size_t i) {
    if (call.value(i).rank() != 1) throw Decline();
    call.facts.require(eq(call.value(i).sizes()[0], x.sizes()[1]));
    return call.value(i).to(x.dtype());
  };
  Val scale = 1 / sqrt(operand(kVariance) + x.like(call.number(kEpsilon)));
  if (call.has(kWeight)) scale = scale * operand(kWeight);
  const Val shift = (call.has(kBias) ? operand(kBias) : x.like(0)) - operand(kMean) * scale;
  call.yield(x * by_channel(scale, x.sizes()) + by_channel(shift, x.sizes()), order);
}

void add_convolution_rules(Rules& rules) {
  rules["convolution"] = convolution;
  rules["avg_pool2d"] = average_pool;
  rules["native_batch_norm"] = [](OpCall& call) {
    record_batch_norm(call);
    for (const size_t i : {1, 2}) call.yield(call.builder.fill(0, call.dtype(i), {0}));
  };
}

}  // namespace pliant::capture
