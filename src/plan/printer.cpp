#include "plan/printer.h"

#include <sstream>

#include "ir/printer.h"

namespace pliant::plan {
namespace {

std::string slot(int number) { return "$" + std::to_string(number); }

const char* on(ir::Device device) { return device == ir::Device::Gpu ? " on gpu" : ""; }

template <class List, class Print>
std::vector<std::string> each(const List& list, const Print& print) {
  std::vector<std::string> parts;
  for (const auto& item : list) parts.push_back(print(item));
  return parts;
}

std::string declaration(int number, ir::DType dtype, const std::string& sizes,
                        const ir::Order& order) {
  std::string text = slot(number) + ": " + std::string(name(dtype)) + sizes;
  if (order == ir::contiguous_order(order.size())) return text;
  return text + " order " + shape::to_string(ir::Sizes(order.begin(), order.end()));
}

class Printer {
 public:
  explicit Printer(const Plan& plan) : plan_(plan) {}

  std::string run() && {
    for (const Register given : plan_.given) line("given " + text(given) + "!");
    evaluate(plan_.evaluated_before_inputs);
    for (const Constant& constant : plan_.constants) {
      const ir::Sizes sizes(constant.sizes.begin(), constant.sizes.end());
      line(declaration(constant.slot, constant.dtype, shape::to_string(sizes), constant.order) +
           on(constant.device) + " = constant");
    }
    for (const Input& input : plan_.inputs)
      line(text(input.binding) + " = input " + std::to_string(input.index));
    for (const Step& step : plan_.steps) {
      evaluate(step.evaluated);
      if (step.saves) line("save " + text(step.saves->view));
      std::visit([&](const auto& work) { print(work); }, step.work);
      if (!step.dead.empty()) line("free " + ir::join(each(step.dead, slot)));
    }
    evaluate(plan_.sizes.code.size());
    if (!plan_.reports.empty()) line("report " + list(plan_.reports));
    line("return " + ir::join(texts(plan_.outputs)));
    return std::move(text_);
  }

 private:
  void line(const std::string& text, size_t depth = 0) {
    text_ += std::string(2 * depth, ' ') + text + "\n";
  }

  void evaluate(size_t end) {
    for (; evaluated_ < end; ++evaluated_) line(plan_.sizes.print(plan_.sizes.code[evaluated_]));
  }

  template <class List>
  [[nodiscard]] std::vector<std::string> texts(const List& items) const {
    return each(items, [&](const auto& item) { return text(item); });
  }
  template <class List>
  [[nodiscard]] std::string list(const List& items) const {
    return "[" + ir::join(texts(items)) + "]";
  }

  [[nodiscard]] std::string text(Register reg) const { return plan_.sizes.print(reg); }
  [[nodiscard]] std::string text(const Binding::Number& number) const {
    return text(number.reg) + (number.binds ? "!" : "");
  }

  [[nodiscard]] std::string text(const Operand& operand) const {
    if (!operand.is_view) return slot(operand.slot);
    return "view(" + slot(operand.slot) + ", " + list(operand.sizes) + ", " +
           list(operand.strides) + ", " + text(operand.offset) + ")";
  }

  [[nodiscard]] std::string text(const Binding& binding) const {
    return declaration(binding.slot, binding.dtype, list(binding.sizes), binding.order) +
           on(binding.device) + (binding.gaps.empty() ? "" : " gaps " + list(binding.gaps)) +
           (binding.unit_strides != kNone ? " unit strides " + text(binding.unit_strides) + "!"
                                          : "");
  }

  void print(const Test& test) {
    line("test " + text(test.condition) + "  # " + plan_.checks[test.check].text);
  }
  void print(const Read& read) { line(text(read.into) + "! = read " + text(read.operand)); }
  void print(const Wait& /*wait*/) { line("wait"); }

  void print(const LibraryCall& call) {
    line(ir::join(texts(call.results)) + (call.results.empty() ? "call " : " = call ") +
         to_string(*call.callee, texts(call.operands), texts(call.numbers)));
    if (call.sends) line("send");
  }

  void print(const Product& product) {
    line(ir::join(each(product.results, slot)) + " = product " + ir::join(texts(product.operands)) +
         (product.convolution
              ? " to " + list(product.sizes) + " by " + to_string(*product.convolution)
              : ""));
    if (product.epilogue) print(*product.epilogue, "with epilogue");
  }

  void print(const Launch& launch, const std::string& title = "launch") {
    line(title + on(launch.device) +
         (launch.shared > 0 ? ", shared loops " + std::to_string(launch.shared) : ""));
    for (const Launch::Result& result : launch.results) {
      line(declaration(result.slot, result.dtype, list(result.sizes), result.order) + " = " +
               (result.takes_over != kNone ? "memory of " + slot(result.takes_over) : "new"),
           1);
    }
    for (size_t i = 0; i < launch.scratch.size(); ++i) {
      line("scratch" + std::to_string(i) + ": " + std::string(name(launch.scratch[i].dtype)) + "[" +
               text(launch.scratch[i].row_elements) + "] for each row",
           1);
    }
    for (const Launch::LoopNest& nest : launch.nests) print(nest);
  }

  void print(const Launch::LoopNest& nest) {
    line("for " + list(nest.extents) +
             (nest.scalars.empty() ? ":" : " with scalars " + list(nest.scalars) + ":"),
         1);
    for (size_t i = 0; i < nest.cursors.size(); ++i) {
      const auto& [in_slot, scratch, offset, strides] = nest.cursors[i];
      const std::string buffer = in_slot != kNone   ? slot(in_slot) + " "
                                 : scratch != kNone ? "scratch" + std::to_string(scratch) + " "
                                                    : "";
      line("cursor " + std::to_string(i) + ": " + buffer + "from " + text(offset) + " by " +
               list(strides),
           2);
    }
    std::istringstream body(kernel::to_string(nest.body));
    for (std::string instruction; std::getline(body, instruction);) line(instruction, 2);
  }

  const Plan& plan_;
  size_t evaluated_ = 0;
  std::string text_;
};

}  // namespace

std::string to_string(const Plan& plan) { return Printer(plan).run(); }

}  // namespace pliant::plan
