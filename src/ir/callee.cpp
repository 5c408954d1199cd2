#include "ir/callee.h"

#include "ir/printer.h"

namespace pliant::ir {
namespace {

std::string real(double value) { return to_string(Expr::real(value)); }

std::string listed(std::span<const Argument> arguments, Names tensors, Names numbers) {
  const Overloaded text{[](std::monostate) -> std::string { return "None"; },
                        [](Argument::UndefinedTensor) -> std::string { return "None"; },
                        [](bool flag) -> std::string { return flag ? "True" : "False"; },
                        [](std::integral auto number) { return std::to_string(number); },
                        [](double number) { return real(number); },
                        [](const std::string& string) { return '"' + string + '"'; },
                        [](const Argument::Complex& z) {
                          return "complex(" + real(z.value.real()) + ", " + real(z.value.imag()) +
                                 ")";
                        },
                        [](const Argument::Device& device) { return device.name; },
                        [](const Argument::Opaque& object) { return "<" + object.type + ">"; },
                        [&](Argument::Tensor tensor) { return tensors[tensor.operand]; },
                        [&](const Argument::Number& number) { return numbers[number.index]; },
                        [&](const Argument::Items& items) {
                          return "[" + listed(items.all, tensors, numbers) + "]";
                        }};
  std::vector<std::string> parts;
  for (const Argument& argument : arguments) parts.push_back(std::visit(text, argument.value));
  return join(parts);
}

std::string to_string(const Gradient& gradient, Names tensors, Names numbers) {
  std::vector<std::string> names;
  size_t next = 0;
  for (const Gradient::Tensor& tensor : gradient.tensors)
    names.push_back(tensor.is_saved ? tensors[next++] : std::string(name(tensor.dtype)));
  std::string text = "backward of " + to_string(gradient.op, names, numbers);
  for (const std::string& result : std::span(names).subspan(gradient.operands))
    text += " " + result;
  for (const std::string& size : numbers.subspan(gradient.numbers)) text += " " + size;
  for (const size_t output : gradient.outputs)
    text += " d" + std::to_string(output) + "=" + tensors[next++];
  text += " for " + shape::to_string(Sizes(gradient.inputs.begin(), gradient.inputs.end()));
  return gradient.autocast ? text + " in " + std::string(name(*gradient.autocast)) : text;
}

std::string to_string(const Communication& call, Names tensors, Names splits) {
  return call.what.to_string() + "(" + tensors[0] +
         (splits.empty() ? "" : ", [" + join(splits) + "]") + ", group " + call.group + ")";
}

std::string to_string(const Reference& /*call*/, Names tensors, Names numbers) {
  return "reference(" + join(tensors) + (tensors.empty() || numbers.empty() ? "" : ", ") +
         join(numbers) + ")";
}

}  // namespace

std::optional<int64_t> Collective::reduction(std::string_view name) {
  const auto* it = std::ranges::find(kReductions, name);
  return it != kReductions.end() ? std::optional(it - kReductions.begin()) : std::nullopt;
}

std::string Collective::to_string() const {
  static constexpr std::array kNames = {"all_reduce", "all_gather", "reduce_scatter", "broadcast",
                                        "all_to_all"};
  const std::string name = kNames[static_cast<size_t>(kind)];
  if (reduces()) return name + "." + kReductions[argument];
  return kind == Kind::Broadcast ? name + ".from" + std::to_string(argument) : name;
}

std::string to_string(const Operator& op, Names tensors, Names numbers) {
  return op.name + (op.overload.empty() ? "" : "." + op.overload) + "(" +
         listed(op.arguments, tensors, numbers) + ")";
}

std::string to_string(const Callee& callee, Names tensors, Names numbers) {
  return std::visit([&](const auto& what) { return to_string(what, tensors, numbers); },
                    callee.what);
}

}  // namespace pliant::ir
