#include "ir/graph.h"

#include <algorithm>
#include <numeric>

namespace pliant::ir {

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size() - 1);
}

ValueId Graph::add(Op op, std::vector<ValueId> operands, DType dtype, Sizes sizes, Order order,
                   std::string where) {
  if (order.empty()) order = contiguous_order(sizes.size());
  const ValueId result = add_value({dtype, std::move(sizes), {std::move(order)}});
  if (!operands.empty()) values[result].device = values[operands[0]].device;
  nodes.push_back({std::move(op), std::move(operands), {result}, std::move(where)});
  return result;
}

Graph Graph::without_nodes() const { return {scope, values, {}, checks, outputs, saved}; }

std::vector<ValueId> Graph::inputs() const {
  std::vector<ValueId> ids;
  for (const Node& node : nodes) {
    const auto* input = node.as<Input>();
    if (input == nullptr) continue;
    ids.resize(std::max<size_t>(ids.size(), input->index + 1), kNoValue);
    ids[input->index] = node.results[0];
  }
  return ids;
}

std::vector<int> Graph::producers() const {
  std::vector<int> positions(values.size(), -1);
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const ValueId result : nodes[i].results) positions[result] = static_cast<int>(i);
  }
  return positions;
}

std::vector<int> Graph::readers() const {
  std::vector<int> counts(values.size());
  for (const Node& node : nodes) {
    for (const ValueId id : node.operands) ++counts[id];
  }
  for (const auto* list : {&outputs, &saved}) {
    for (const ValueId id : *list) ++counts[id];
  }
  return counts;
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

ValueId placing_operand(const Graph& graph, const Node& node, ValueId result) {
  return node.operands.empty() ? kNoValue : node.operands[std::max(graph[result].lies_in, 0)];
}

std::optional<Placement> place(const Graph& graph, const Node& node, ValueId result,
                               const Placement& operand) {
  const Value& value = graph[result];
  if (value.lies_in >= 0) return operand;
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
      auto found =
          place(graph, node, result, places[std::max(placing_operand(graph, node, result), 0)]);
      if (!found) throw std::logic_error("a reshape cannot be a view of its operand");
      places[result] = std::move(*found);
    }
  }
  return places;
}

std::vector<ValueId> view_bases(const Graph& graph) {
  std::vector<ValueId> bases(graph.values.size());
  std::iota(bases.begin(), bases.end(), 0);
  for (const Node& node : graph.nodes) {
    if (node.is<View, Reshape>()) bases[node.results[0]] = bases[node.operands[0]];
  }
  return bases;
}

bool writes_in_place(const Graph& graph, const Node& node) {
  return std::ranges::any_of(node.results, [&](ValueId id) { return graph[id].lies_in >= 0; });
}

std::vector<size_t> in_place_writes(const Graph& graph) {
  const std::vector<ValueId> bases = view_bases(graph);
  std::vector<size_t> positions(graph.values.size(), kNever);
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    for (const ValueId id : graph.nodes[n].results) {
      if (graph[id].lies_in >= 0) positions[bases[placing_operand(graph, graph.nodes[n], id)]] = n;
    }
  }
  return positions;
}

std::optional<std::vector<int>> coordinates_of(const Scatter& scatter) {
  std::vector<int> coordinates;
  for (const Affine& dim : scatter.map.dims) {
    const auto moving = std::ranges::find(dim.strides, Expr(1));
    coordinates.push_back(moving != dim.strides.end() ? moving - dim.strides.begin() : -1);
  }
  const bool is_plain =
      scatter.map == IndexMap::following(scatter.map.rank, coordinates) &&
      std::ranges::all_of(scatter.dims, [&](int d) { return coordinates[d] < 0; });
  return is_plain ? std::optional(coordinates) : std::nullopt;
}

}  // namespace pliant::ir
