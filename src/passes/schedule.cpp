#include "passes/schedule.h"

#include <algorithm>

#include "ir/printer.h"

namespace pliant::passes {
namespace {

std::vector<std::string> ops_of(const LoopNest& nest) {
  using Code = kernel::Instruction::Code;
  std::vector<std::string> ops;
  for (const kernel::Instruction& instruction : nest.body) {
    const std::string op(info(instruction.op).name);
    if (instruction.code == Code::Apply && instruction.op != ir::PointOp::Cast) ops.push_back(op);
    if (instruction.code == Code::Accumulate) ops.push_back("reduce_" + op);
    if (instruction.index() >= 0) ops.emplace_back(instruction.writes() ? "scatter" : "gather");
  }
  if (ops.empty()) ops.emplace_back("copy");
  return ops;
}

}  // namespace

std::string to_string(const Kernel& kernel, std::span<const std::string> names) {
  std::vector<std::string> lines;
  for (const LoopNest& nest : kernel.nests) {
    std::vector<std::string> written;
    for (const kernel::Instruction& instruction : nest.body) {
      if (instruction.writes()) written.push_back(names[nest.cursors[instruction.slot].buffer]);
    }
    lines.push_back((kernel.device == ir::Device::Gpu ? "  on gpu for " : "  for ") +
                    shape::to_string(nest.extents) + ": " + ir::join(written) + " = " +
                    ir::join(ops_of(nest), " "));
  }
  return ir::join(lines, "\n");
}

std::string name_of(const Kernel& kernel) {
  constexpr size_t kMostWords = 7;
  std::vector<std::string> words = {"fused"};
  for (const LoopNest& nest : kernel.nests) {
    for (const std::string& op : ops_of(nest)) {
      if (words.size() < kMostWords && std::ranges::count(words, op) == 0) words.push_back(op);
    }
  }
  return ir::join(words, "_");
}

std::string to_string(const Schedule& schedule, const ir::Graph& graph) {
  const std::vector<std::string> names = ir::value_names(graph);
  std::string text;
  for (const auto& step : schedule) {
    if (const auto* unfused = std::get_if<Unfused>(&step)) {
      const ir::Node& node = graph.nodes[unfused->node];
      text += (node.is<ir::Bind>() ? "" : "library ") + to_string(node, names) + "\n";
    } else {
      text += "kernel\n" + to_string(std::get<Kernel>(step), names) + "\n";
    }
  }
  return text;
}

}  // namespace pliant::passes
