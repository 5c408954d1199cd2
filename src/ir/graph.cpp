#include "ir/graph.h"

namespace pliant::ir {

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::add(Op op, std::vector<ValueId> operands, DType dtype, Sizes sizes, Order order,
                   std::string where) {
  if (order.empty()) order = contiguous_order(sizes.size());
  const ValueId result = add_value({dtype, std::move(sizes), {std::move(order)}});
  nodes.push_back({std::move(op), std::move(operands), {result}, std::move(where)});
  return result;
}

Graph Graph::without_nodes() const { return {scope, values, {}, checks, outputs, saved}; }

std::vector<int> Graph::producers() const {
  std::vector<int> positions(values.size(), -1);
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const ValueId result : nodes[i].results) positions[result] = static_cast<int>(i);
  }
  return positions;
}

void for_each_expr(Op& op, const std::function<void(Expr&)>& visit) {
  const auto affine = [&](Affine& a) {
    visit(a.offset);
    for (Expr& stride : a.strides) visit(stride);
  };
  const auto map = [&](IndexMap& m) {
    for (Affine& dim : m.dims) affine(dim);
  };
  std::visit(
      Overloaded{[&](Fill& fill) { visit(fill.value); }, [&](Iota& iota) { affine(iota.index); },
                 [&](View& view) { map(view.map); }, [&](Gather& gather) { map(gather.map); },
                 [&](Scatter& scatter) { map(scatter.map); },
                 [&](Library& call) {
                   for (Expr& number : call.numbers) visit(number);
                 },
                 [](auto&) {}},
      op);
}

std::optional<Placement> place(const Graph& graph, const Node& node, ValueId result,
                               const Placement& operand) {
  const Value& value = graph[result];
  if (const auto* view = node.as<View>()) {
    return Placement{operand.root, compose(operand.layout, view->map)};
  }
  if (!node.is<Reshape>()) return Placement{result, layout_of(value.packing, value.sizes)};
  auto layout = reshape_layout(operand.layout, graph[node.operands[0]].sizes, value.sizes);
  if (!layout) return std::nullopt;
  return Placement{operand.root, std::move(*layout)};
}

std::vector<Placement> place_all(const Graph& graph) {
  std::vector<Placement> places(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId result : node.results) {
      auto found = place(graph, node, result, places[node.operands.empty() ? 0 : node.operands[0]]);
      if (!found) throw std::logic_error("a reshape cannot be a view of its operand");
      places[result] = std::move(*found);
    }
  }
  return places;
}

}  // namespace pliant::ir
