#include "passes/reference.h"

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

Graph lower_to_aten(const Graph& graph) {
  Graph out = graph.without_nodes();
  for (Node node : graph.nodes) {
    // A tensor cannot have a negative stride.
    const auto runs_backwards = [](const Affine& dim) {
      return !std::ranges::all_of(dim.strides, [](Expr e) { return ge(e, 0).is_true(); });
    };
    if (const auto* view = node.as<View>();
        view != nullptr && std::ranges::any_of(view->map.dims, runs_backwards))
      node.op = Gather{view->map};
    if (node.is<Fill, Iota, Map, Reduce, Concat, Gather, Scatter, Write>()) {
      Value& value = out.values[node.results[0]];
      value.declared = value.sizes;
      std::vector<Expr> numbers = value.sizes;
      for_each_expr(node.op, [&](Expr e) { numbers.push_back(e); });
      node.op = Library({Reference{std::make_shared<const Node>(node), value.dtype,
                                   value.packing.order, value.device}},
                        std::move(numbers));
    }
    out.nodes.push_back(std::move(node));
  }
  return out;
}

}  // namespace pliant::passes
