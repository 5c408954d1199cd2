#include "explain/misses.h"

#include "aten/operators.h"
#include "ir/printer.h"

namespace pliant::explain {
namespace {

using runtime::Fit;
using runtime::Miss;

std::string failed_check(const plan::Check& check, const runtime::Frame& frame) {
  std::vector<std::string> values;
  for (const auto& [name, type, reg] : check.symbols)
    values.push_back(name + " is " + to_string(ir::Expr::constant(type, frame.registers[reg])));
  return check.text + " should hold, and " + ir::join(values, " and ");
}

std::string first_line_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return aten::summary_of(thrown);
  }
}

std::string unfit_input(const Miss& miss, const ir::Graph& graph, const runtime::InputKind& kind,
                        const at::Tensor& tensor) {
  const auto node = std::ranges::find_if(graph.nodes, [&](const ir::Node& candidate) {
    return candidate.is<ir::Input>() && candidate.as<ir::Input>()->index == miss.input;
  });
  const ir::Value& value = graph[node->results[0]];
  const auto should = [](const char* field, const auto& expected, const auto& found) {
    return c10::str(field, " should be ", expected, ", and is ", found);
  };
  const auto truth = [](bool flag) { return flag ? "True" : "False"; };
  const bool is_foreign =
      !aten::is_plain(tensor) || backend::Backend::find(tensor.device()) == nullptr;
  if ((is_foreign && tensor.key_set() != kind.keys) || aten::has_tangent(tensor))
    return should("", "a plain dense tensor on " + kind.device.str(),
                  c10::str("one with ", tensor.key_set()));
  if (tensor.device() != kind.device) return should(".device", kind.device, tensor.device());
  if (tensor.scalar_type() != aten::to_torch(value.dtype))
    return should(".dtype", c10::getDtypeNames(aten::to_torch(value.dtype)).first,
                  c10::getDtypeNames(tensor.scalar_type()).first);
  if (tensor.dim() != std::ssize(value.sizes))
    return should(".dim()", value.sizes.size(), tensor.dim());
  if (tensor.requires_grad() != kind.requires_grad)
    return should(".requires_grad", truth(kind.requires_grad), truth(tensor.requires_grad()));
  if (tensor.key_set() != kind.keys)
    return should(".is_inference()", truth(!tensor.is_inference()), truth(tensor.is_inference()));
  if (miss.fit == Fit::WrongSize)
    return should(".shape", shape::to_string(value.declared), tensor.sizes());
  if (miss.fit == Fit::WrongLayout)
    return should(".stride()", shape::to_string(layout_of(value.packing, value.declared).strides),
                  tensor.strides());
  return " should share no memory with another input, since one is written, and it does";
}

}  // namespace

Complaint describe_miss(const runtime::Executable& executable, const Miss& miss,
                        runtime::Inputs inputs, const runtime::Frame& frame,
                        const std::string& name) {
  const std::vector<plan::Note>& notes = executable.forward().executor.plan().notes;
  switch (miss.cause) {
    case Miss::Cause::Check: return {miss.check->where, failed_check(*miss.check, frame)};
    case Miss::Cause::Result:
      return {notes[miss.step].where,
              notes[miss.step].text + " gives another rank, dtype, device or layout"};
    case Miss::Cause::State:
      return {notes[miss.step].where,
              "Python state that it reads after a custom operator has changed while that ran"};
    case Miss::Cause::Device: return {"", "another GPU is the current one"};
    case Miss::Cause::Overflow: return {"", "a size or a number does not fit 64 bits"};
    case Miss::Cause::Raised:
      return {miss.step < notes.size() ? notes[miss.step].where : "",
              "its plan raised an error: " + first_line_of(miss.error)};
    case Miss::Cause::Input: break;
  }
  return {"", name + unfit_input(miss, executable.forward().graph, executable.kind_of(miss.input),
                                 *inputs[miss.input])};
}

}  // namespace pliant::explain
