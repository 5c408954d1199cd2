#include "ir/printer.h"

#include <algorithm>
#include <charconv>

namespace pliant::ir {
namespace {

std::string list(const auto& dims) { return shape::to_string(Sizes(dims.begin(), dims.end())); }

std::vector<std::string> named(const std::vector<ValueId>& ids,
                               std::span<const std::string> names) {
  std::vector<std::string> result;
  result.reserve(ids.size());
  for (const ValueId id : ids) result.push_back(names[id].empty() ? "<undefined>" : names[id]);
  return result;
}

std::string type(const Value& value, PrintOptions options) {
  std::string text = std::string(name(value.dtype)) + shape::to_string(value.sizes);
  if (value.device == Device::Gpu) text += " on gpu";
  if (!options.layouts) return text;
  if (value.lies_in >= 0) return text + " in place";
  if (!value.packing.is_dense()) {
    return text + " strides " + shape::to_string(layout_of(value.packing, value.sizes).strides);
  }
  const bool usual = value.packing.order == contiguous_order(value.sizes.size());
  return usual ? text : text + " order " + list(value.packing.order);
}

}  // namespace

std::string digest_of(const Bytes& bytes) {
  const size_t hash =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  std::array<char, 16> digits{};
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), hash, 16).ptr};
}

std::string join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i == 0 ? "" : separator).append(parts[i]);
  return text;
}

std::vector<std::string> value_names(const Graph& graph) {
  std::vector<std::string> names(graph.values.size());
  int count = 0;
  for (const Node& node : graph.nodes) {
    for (const ValueId result : node.results) names[result] = "%" + std::to_string(count++);
  }
  return names;
}

std::string to_string(const Convolution& op) {
  return (op.pools ? "size=" + list(op.size) : "groups=" + std::to_string(op.groups)) +
         ", stride=" + list(op.stride) + ", padding=" + list(op.padding) +
         ", dilation=" + list(op.dilation);
}

std::string to_string(const Node& node, std::span<const std::string> names) {
  const std::vector<std::string> operands = named(node.operands, names);
  const auto call = [&](std::string_view op, const std::string& attributes = "") {
    const char* comma = operands.empty() || attributes.empty() ? "" : ", ";
    return std::string(op) + "(" + join(operands) + comma + attributes + ")";
  };
  return std::visit(
      Overloaded{
          [&](const Input& op) { return call("input", std::to_string(op.index)); },
          [&](const Constant& op) { return call("constant", digest_of(*op.bytes)); },
          [&](const Fill& op) { return call("fill", to_string(op.value)); },
          [&](const Iota& op) { return call("iota", to_string(op.index)); },
          [&](const Map& op) { return call(info(op.op).name); },
          [&](const Reduce& op) { return "reduce_" + call(info(op.op).name, list(op.dims)); },
          [&](const View& op) { return call("view", to_string(op.map)); },
          [&](const Reshape&) { return call("reshape"); },
          [&](const Concat& op) { return call("concat", "dim=" + std::to_string(op.dim)); },
          [&](const Gather& op) {
            return call("gather", to_string(op.map) + ", " + list(op.dims));
          },
          [&](const Scatter& op) {
            return "scatter_" + call(info(op.op).name, to_string(op.map) + ", " + list(op.dims));
          },
          [&](const Write&) { return call("write"); },
          [&](const Matmul&) { return call("matmul"); },
          [&](const Convolution& op) {
            return call(op.pools ? "pool_" + std::string(info(*op.pools).name) : "convolution",
                        to_string(op));
          },
          [&](const Bind& op) { return call("bind", to_string(op.symbol)); },
          [&](const Library& op) {
            std::vector<std::string> numbers;
            numbers.reserve(op.numbers.size());
            for (const Expr number : op.numbers) numbers.push_back(to_string(number));
            return to_string(*op.callee, operands, numbers);
          }},
      node.op);
}

std::string name_of(const Node& node) {
  Node alone = node;
  std::ranges::fill(alone.operands, 0);
  const std::string text = to_string(alone, std::array{std::string()});
  return text.substr(0, text.find('('));
}

std::string to_string(const Graph& graph, PrintOptions options) {
  const std::vector<std::string> names = value_names(graph);
  std::string text;
  std::string_view where;
  for (const Node& node : graph.nodes) {
    if (options.locations && !node.where.empty() && node.where != where) {
      where = node.where;
      text += "# " + node.where + "\n";
    }
    std::vector<std::string> results;
    results.reserve(node.results.size());
    for (const ValueId id : node.results)
      results.push_back(names[id] + ": " + type(graph[id], options));
    text += join(results) + (results.empty() ? "" : " = ") + to_string(node, names) + "\n";
  }
  if (!graph.saved.empty()) text += "save " + join(named(graph.saved, names)) + "\n";
  return text + "return " + join(named(graph.outputs, names)) + "\n";
}

}  // namespace pliant::ir
