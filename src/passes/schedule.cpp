#include "passes/schedule.h"

#include "ir/printer.h"

namespace pliant::passes {

std::string to_string(const Schedule& schedule, const ir::Graph& graph) {
  using Code = kernel::Instruction::Code;
  const std::vector<std::string> names = ir::value_names(graph);
  std::string text;
  for (const auto& step : schedule) {
    if (const auto* unfused = std::get_if<Unfused>(&step)) {
      const ir::Node& node = graph.nodes[unfused->node];
      text += (node.is<ir::Bind>() ? "" : "library ") + to_string(node, names) + "\n";
      continue;
    }
    text += "kernel\n";
    for (const Stage& stage : std::get<Kernel>(step).stages) {
      std::vector<std::string> ops;
      std::vector<std::string> written;
      for (const kernel::Instruction& instruction : stage.body) {
        const std::string op(info(instruction.op).name);
        if (instruction.code == Code::Apply && instruction.op != ir::PointOp::Cast)
          ops.push_back(op);
        if (instruction.code == Code::Accumulate) ops.push_back("reduce_" + op);
        if (instruction.index() >= 0) ops.emplace_back(instruction.writes() ? "scatter" : "gather");
        if (instruction.writes()) written.push_back(names[stage.streams[instruction.slot].buffer]);
      }
      text += "  for " + shape::to_string(stage.extents) + ": " + ir::join(written) + " = " +
              (ops.empty() ? "copy" : ir::join(ops, " ")) + "\n";
    }
  }
  return text;
}

}  // namespace pliant::passes
