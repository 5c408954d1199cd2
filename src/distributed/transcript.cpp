#include "distributed/transcript.h"

#include "aten/devices.h"
#include "capture/record/sharded.h"
#include "ir/printer.h"

namespace pliant::distributed {
namespace {

using capture::Traced;
using ir::Expr;

std::string sharding_text(const at::Tensor& tensor) {
  const Traced& traced = *Traced::of(tensor);
  return traced.is_sharded() ? traced.shard().sharding->to_string() : "local";
}

}  // namespace

void Transcript::name(const at::Tensor& traced) {
  int& number = Traced::of(traced)->taped_as;
  if (number < 0) number = tensors_++;
}

int Transcript::number_of(const at::Tensor& traced) {
  const Traced& impl = *Traced::of(traced);
  if (impl.taped_as < 0 && impl.copy_of >= 0) {
    lines_.push_back({.operands = {impl.copy_of}, .note = "detach"});
    name(traced);
  }
  return impl.taped_as;
}

void Transcript::add_input(const at::Tensor& traced) {
  lines_.push_back({.note = "input"});
  name(traced);
}

void Transcript::add_constant(const at::Tensor& traced, std::shared_ptr<const ir::Bytes> bytes) {
  lines_.push_back({.constant = std::move(bytes)});
  name(traced);
}

void Transcript::add_op(const LibraryArguments& arguments, const Stack& results) {
  const ir::Autocast autocast = aten::autocast_of(ir::Device::Cpu);
  Line line{.call = arguments.op,
            .numbers = arguments.numbers,
            .note = std::string(autocast.is_on ? ir::name(autocast.dtype) : "")};
  for (const at::Tensor& tensor : arguments.tensors) line.operands.push_back(number_of(tensor));
  bool has_effect = !arguments.op.written.empty();
  for (const c10::IValue& value : results) {
    aten::for_each_tensor(value, [&](const at::Tensor& result) {
      name(result);
      has_effect = true;
    });
  }
  if (has_effect) lines_.push_back(std::move(line));
}

void Transcript::add_conversion(const at::Tensor& operand, Sizes numbers,
                                const at::Tensor& result) {
  const int source = number_of(operand);
  lines_.push_back(
      {.operands = {source}, .numbers = std::move(numbers), .note = sharding_text(result)});
  name(result);
  converts_ = true;
}

std::string Transcript::text(const Tensors& inputs, const Tensors& results) {
  const auto is_sharded = [](const at::Tensor& x) { return Traced::of(x)->is_sharded(); };
  if (!converts_ && std::ranges::none_of(inputs, is_sharded)) return {};

  bool is_complete = true;
  const auto name_of = [&](int number) {
    is_complete &= number >= 0;
    return "%" + std::to_string(number);
  };
  std::string text;
  for (const at::Tensor& input : inputs)
    text += c10::str(input.scalar_type(), to_string(Traced::of(input)->window().sizes),
                     sharding_text(input), "\n");
  for (const at::Tensor& result : results) text += name_of(number_of(result));
  for (const Line& line : lines_) {
    std::vector<std::string> operands;
    std::vector<std::string> numbers;
    for (const int operand : line.operands) operands.push_back(name_of(operand));
    for (const Expr e : line.numbers) numbers.push_back(to_string(e));
    text += line.call ? to_string(*line.call, operands, numbers)
                      : ir::join(operands) + ";" + ir::join(numbers);
    if (line.constant) text += ir::digest_of(*line.constant);
    text += line.note + "\n";
  }
  return is_complete ? text : std::string();
}

}  // namespace pliant::distributed
