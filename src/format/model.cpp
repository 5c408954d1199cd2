#include "format/model.h"

#include "ir/printer.h"

namespace pliant::format {

bool is_same(const Literal& a, const Literal& b) {
  const auto* x = std::get_if<double>(&a);
  const auto* y = std::get_if<double>(&b);
  return x != nullptr && y != nullptr ? ir::Expr::real(*x) == ir::Expr::real(*y) : a == b;
}

std::string to_string(const Literal& literal) {
  return std::visit(
      ir::Overloaded{[](std::monostate) -> std::string { return "None"; },
                     [](bool flag) -> std::string { return flag ? "True" : "False"; },
                     [](int64_t number) { return std::to_string(number); },
                     [](double number) { return shape::to_string(ir::Expr::real(number)); },
                     [](const std::string& text) { return "'" + text + "'"; }},
      literal);
}

std::string expected_by(const Guard& guard, const Trace& trace) {
  std::vector<std::string> values;
  for (const Literal& value : guard.values) values.push_back(to_string(value));
  switch (guard.expects) {
    case Expectation::Absent: return "absent";
    case Expectation::Equal: return values[0];
    case Expectation::Tensor: return "a tensor";
    case Expectation::Int: return "an int";
    case Expectation::Float: return "a float";
    case Expectation::Jagged: return "a jagged tensor";
    case Expectation::Class: return "a " + std::get<std::string>(guard.values[0]);
    case Expectation::Length: return "of length " + std::to_string(guard.number);
    case Expectation::Filled: return "not empty";
    case Expectation::Keys: return values.empty() ? "empty" : "keyed by " + ir::join(values);
    case Expectation::Same: return "the same object as " + trace.sources[guard.number].name;
    case Expectation::Other: return "another object than " + trace.sources[guard.number].name;
    case Expectation::Occurrences: break;
  }
  return "distinct from every other object that is read";
}

std::string mode_of(ir::Autocast autocast, ir::DType default_dtype,
                    std::optional<Autograd> autograd) {
  std::string text = "default dtype " + std::string(name(default_dtype));
  if (autograd)
    text +=
        autograd->inference ? ", inference_mode" : (autograd->grad ? ", grad mode" : ", no_grad");
  if (autocast == ir::Autocast()) return text + ", no autocast";
  return text + (autocast.is_on ? ", autocast to " : ", autocast off but set to ") +
         std::string(name(autocast.dtype));
}

bool shares_arguments(const Trace& trace) {
  const auto is_argument = [&](size_t input) { return !trace.tensor_inputs[input].is_weight; };
  return std::ranges::any_of(trace.stores, is_argument, &Store::input) ||
         std::ranges::any_of(trace.parts, [&](const Part& part) {
           return part.kind == PartKind::Tensor && trace.tensors[part.index].is_input &&
                  is_argument(trace.tensors[part.index].index);
         });
}

void for_each_expr(const Trace& trace, const std::function<void(ir::Expr)>& visit) {
  for (const ir::Node& node : trace.graph.nodes) {
    ir::Op op = node.op;
    ir::for_each_expr(op, visit);
    if (const auto* bind = node.as<ir::Bind>()) visit(bind->symbol);
    for (const ir::ValueId id : node.results) {
      const ir::Value& value = trace.graph[id];
      for (const auto* sizes : {&value.sizes, &value.declared, &value.packing.gaps})
        std::ranges::for_each(*sizes, visit);
      visit(value.packing.unit_strides);
    }
  }
  std::ranges::for_each(trace.graph.checks, visit, &ir::Check::condition);
  std::ranges::for_each(trace.number_inputs, visit, &NumberInput::symbol);
  std::ranges::for_each(trace.numbers, visit);
  for (const Output& output : trace.tensors) {
    std::ranges::for_each(output.sizes, visit);
    if (!output.layout) continue;
    visit(output.layout->offset);
    std::ranges::for_each(output.layout->strides, visit);
  }
}

}  // namespace pliant::format
