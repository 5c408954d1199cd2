#include "passes/products.h"

#include <algorithm>

#include "passes/simplify.h"

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

namespace {

class Grouper {
 public:
  explicit Grouper(const Graph& graph)
      : graph_(graph),
        producers_(graph.producers()),
        is_placed_(graph.nodes.size()),
        out_(graph.without_nodes()) {}

  Graph run() && {
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      if (is_placed_[n]) continue;
      Node node = graph_.nodes[n];
      if (has_one_matrix(node)) gather(node, n + 1);
      out_.nodes.push_back(std::move(node));
      is_placed_[n] = true;
    }
    return std::move(out_);
  }

 private:
  [[nodiscard]] bool has_one_matrix(const Node& node) const {
    return node.is<Matmul>() && graph_[node.operands[1]].sizes.size() == 2;
  }

  /// It stops at the next piece of heavy work, so that no result is made long before it is read.
  void gather(Node& group, size_t next) {
    for (; next < graph_.nodes.size(); ++next) {
      const Node& node = graph_.nodes[next];
      if (!is_unfused(node)) continue;
      if (!has_one_matrix(node) || node.operands[0] != group.operands[0] ||
          graph_[node.results[0]].dtype != graph_[group.results[0]].dtype ||
          !hoist(node.operands[1]))
        return;
      group.operands.push_back(node.operands[1]);
      group.results.push_back(node.results[0]);
      is_placed_[next] = true;
    }
  }

  /// Places a value now, if that takes nothing but views, inputs and constants.
  bool hoist(ValueId id) {
    const size_t n = producers_[id];
    if (is_placed_[n]) return !graph_.nodes[n].is<Matmul>();
    const Node& node = graph_.nodes[n];
    if (!is_given(node) && !(node.is<View>() && hoist(node.operands[0]))) return false;
    out_.nodes.push_back(node);
    is_placed_[n] = true;
    return true;
  }

  const Graph& graph_;
  std::vector<int> producers_;
  std::vector<bool> is_placed_;
  Graph out_;
};

/// The [batch, heads, repeats, tokens, width] view, with nothing along its repeats, of which this
/// [batch, heads x repeats, tokens, width] value is a copy.
const Node* repeating_view(const Graph& graph, const std::vector<int>& producers, ValueId id) {
  const Sizes& merged = graph[id].sizes;
  const Node* node = &graph.nodes[producers[id]];
  if (!node->is<Reshape>()) return nullptr;
  node = &graph.nodes[producers[node->operands[0]]];
  if (node->is<Map>() && node->as<Map>()->op == PointOp::Copy)
    node = &graph.nodes[producers[node->operands[0]]];
  if (!node->is<View>()) return nullptr;

  const Sizes& sizes = graph[node->results[0]].sizes;
  const bool fits = sizes.size() == 5 && sizes[2].is_constant() && sizes[2].hint() > 0 &&
                    merged == Sizes{sizes[0], sizes[1] * sizes[2], sizes[3], sizes[4]};
  const auto repeats = [](const Affine& dim) { return dim.strides[2] == 0; };
  return fits && std::ranges::all_of(node->as<View>()->map.dims, repeats) ? node : nullptr;
}

}  // namespace

Graph group_products(const Graph& graph) { return Grouper(graph).run(); }

bool is_epilogue(const Kernel& kernel, const Node& products, const Graph& graph) {
  const auto is_product = [&](ValueId id) { return std::ranges::count(products.results, id) > 0; };
  Sizes sizes = graph[products.results[0]].sizes;
  // An operand of the products must stay as it is until all patches are made.
  const auto is_new = [&](const auto& result) {
    return result.second == kNoValue || is_product(result.second);
  };
  if (kernel.nests.size() != 1 || kernel.in_place ||
      (products.is<Matmul>() &&
       (graph[products.operands[1]].sizes.size() != 2 || sizes.back() == 1)) ||
      !std::ranges::all_of(products.results,
                           [&](ValueId id) { return graph[id].sizes == sizes; }) ||
      !std::ranges::all_of(kernel.results, is_new))
    return false;

  std::erase(sizes, Expr(1));
  const Affine in_order = layout_of({contiguous_order(sizes.size())}, sizes);
  const LoopNest& nest = kernel.nests[0];
  bool reads_one = false;
  for (const kernel::Instruction& step : nest.body) {
    if (!step.has_cursor()) continue;
    const Cursor& cursor = nest.cursors[step.slot];
    if (step.code == kernel::Instruction::Code::Accumulate || (step.writes() && step.index() >= 0))
      return false;
    if (!is_product(cursor.buffer)) continue;
    if (step.index() >= 0 || cursor.address != in_order) return false;
    reads_one = true;
  }
  return reads_one && nest.extents == sizes;
}

void prepare_epilogues(Schedule& schedule, const Graph& graph) {
  for (size_t i = 0; i + 1 < schedule.size(); ++i) {
    const auto* unfused = std::get_if<Unfused>(&schedule[i]);
    const auto* kernel = std::get_if<Kernel>(&schedule[i + 1]);
    if (unfused == nullptr || kernel == nullptr || !graph.nodes[unfused->node].is<Convolution>() ||
        kernel->in_place)
      continue;
    const ValueId made = graph.nodes[unfused->node].results[0];
    const auto is_apart = [&](const LoopNest& nest) {
      return nest.extents.size() <= 1 &&
             std::ranges::count(nest.cursors, made, &Cursor::buffer) == 0;
    };
    const auto is_new = [](const auto& result) { return result.second == kNoValue; };
    if (std::ranges::all_of(kernel->nests, is_apart) &&
        std::ranges::all_of(kernel->results, is_new))
      std::swap(schedule[i], schedule[i + 1]);
  }
}

Graph skip_widened_weights(const Graph& graph) {
  const std::vector<int> producers = graph.producers();
  const auto is_exact = [](DType from, DType to) {
    return from == DType::I8 ? math_type(to) == DType::F32 : is_half(from) && to == DType::F32;
  };
  Graph out = graph.without_nodes();
  bool has_changed = false;
  for (Node node : graph.nodes) {
    if (node.is<Matmul>() && graph[node.operands[1]].sizes.size() == 2 &&
        graph[node.results[0]].device == Device::Cpu) {
      const Value& wide = graph[node.operands[1]];
      const Node& maker = graph.nodes[producers[node.operands[1]]];
      const Node& cast = maker.is<View>() ? graph.nodes[producers[maker.operands[0]]] : maker;
      if (cast.is<Map>() && cast.as<Map>()->op == PointOp::Cast &&
          is_exact(graph[cast.operands[0]].dtype, wide.dtype)) {
        const ValueId narrow = cast.operands[0];
        node.operands[1] = maker.is<View>() ? out.add(maker.op, {narrow}, graph[narrow].dtype,
                                                      wide.sizes, {}, maker.where)
                                            : narrow;
        has_changed = true;
      }
    }
    out.nodes.push_back(std::move(node));
  }
  return has_changed ? simplify(out) : out;
}

Graph skip_repeated_heads(const Graph& graph) {
  const std::vector<int> producers = graph.producers();
  Graph out = graph.without_nodes();
  for (Node node : graph.nodes) {
    const bool attends = node.is<Library>() && callee_of(node)->groups_heads;
    const Node* keys = attends ? repeating_view(graph, producers, node.operands[1]) : nullptr;
    const Node* values = attends ? repeating_view(graph, producers, node.operands[2]) : nullptr;
    if (keys != nullptr && values != nullptr &&
        graph[keys->results[0]].sizes[2] == graph[values->results[0]].sizes[2]) {
      for (const auto& [operand, view] : {std::pair(1, keys), std::pair(2, values)}) {
        Sizes sizes = graph[view->results[0]].sizes;
        sizes.erase(sizes.begin() + 2);
        const IndexMap map =
            compose(view->as<View>()->map, IndexMap::following(4, {0, 1, -1, 2, 3}));
        node.operands[operand] = out.add(View{map}, view->operands, graph[view->results[0]].dtype,
                                         std::move(sizes), {}, view->where);
      }
    }
    out.nodes.push_back(std::move(node));
  }
  return prune(out);
}

}  // namespace pliant::passes
