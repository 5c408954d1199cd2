// Why a plan did not serve a call, in words.
#include "ir/printer.h"
#include "runtime/executable.h"

namespace pliant::runtime {
namespace {

std::string failed_check(const Plan& plan, ir::Expr condition, const Frame& frame) {
  std::vector<std::string> values;
  for_each_symbol(condition, [&](ir::Expr symbol) {
    values.push_back(to_string(symbol) + " is " + to_string(plan.value_of(symbol, frame)));
  });
  return to_string(condition) + " should hold, and " + ir::join(values, " and ");
}

std::string first_line_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    const std::string_view text = thrown.what();
    return std::string(text.substr(0, text.find('\n')));
  }
}

std::string unfit_input(const Miss& miss, const ir::Graph& graph, const InputKind& kind,
                        const at::Tensor& tensor) {
  const auto node = std::ranges::find_if(graph.nodes, [&](const ir::Node& candidate) {
    return candidate.is<ir::Input>() && candidate.as<ir::Input>()->index == miss.input;
  });
  const ir::Value& value = graph[node->results[0]];
  const auto should = [](const char* field, const auto& expected, const auto& found) {
    return c10::str(field, " should be ", expected, ", and is ", found);
  };
  const auto truth = [](bool flag) { return flag ? "True" : "False"; };
  if ((!is_plain(tensor) && tensor.key_set() != kind.keys) || has_tangent(tensor))
    return should("", "a plain dense CPU tensor", c10::str("one with ", tensor.key_set()));
  if (tensor.scalar_type() != to_torch(value.dtype))
    return should(".dtype", c10::getDtypeNames(to_torch(value.dtype)).first,
                  c10::getDtypeNames(tensor.scalar_type()).first);
  if (tensor.dim() != std::ssize(value.sizes))
    return should(".dim()", value.sizes.size(), tensor.dim());
  if (tensor.requires_grad() != kind.requires_grad)
    return should(".requires_grad", truth(kind.requires_grad), truth(tensor.requires_grad()));
  if (tensor.key_set() != kind.keys)
    return should(".is_inference()", truth(!tensor.is_inference()), truth(tensor.is_inference()));
  if (miss.fit == Arrival::Fit::WrongSize)
    return should(".shape", shape::to_string(value.declared), tensor.sizes());
  if (miss.fit == Arrival::Fit::WrongLayout)
    return should(".stride()", shape::to_string(layout_of(value.packing, value.declared).strides),
                  tensor.strides());
  return " should share no memory with another input, since one is written, and it does";
}

}  // namespace

std::pair<std::string, std::string> Executable::describe(const Miss& miss, Inputs inputs,
                                                         const Frame& frame,
                                                         const std::string& name) const {
  const Plan& plan = forward();
  switch (miss.cause) {
    case Miss::Cause::Check:
      return {miss.check->where, failed_check(plan, miss.check->condition, frame)};
    case Miss::Cause::Result:
      return {plan.notes()[miss.step].where,
              plan.notes()[miss.step].text + " gives another rank, dtype or layout"};
    case Miss::Cause::State:
      return {plan.notes()[miss.step].where,
              "Python state that it reads after a custom operator has changed while that ran"};
    case Miss::Cause::Overflow: return {"", "a size or a number does not fit 64 bits"};
    case Miss::Cause::Raised:
      return {miss.step < plan.notes().size() ? plan.notes()[miss.step].where : "",
              "its plan raised an error: " + first_line_of(miss.error)};
    case Miss::Cause::Input: break;
  }
  return {"",
          name + unfit_input(miss, plan.graph(), trace_.inputs[miss.input], *inputs[miss.input])};
}

}  // namespace pliant::runtime
