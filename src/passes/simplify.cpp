#include "passes/simplify.h"

#include <algorithm>
#include <numeric>

#include "ir/printer.h"

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

/// Everything that makes a pure node what it is.
std::vector<Expr> fingerprint(const Graph& graph, Node node) {
  const Value& result = graph[node.results[0]];
  std::vector<Expr> key = {static_cast<int64_t>(node.op.index()),
                           static_cast<int64_t>(result.dtype), result.lies_in,
                           static_cast<int64_t>(result.device)};
  const auto append = [&](const auto& list) {
    key.emplace_back(static_cast<int64_t>(list.size()));
    key.insert(key.end(), list.begin(), list.end());
  };
  append(node.operands);
  append(result.sizes);
  append(result.packing.order);
  for_each_expr(node.op, [&](Expr e) { key.push_back(e); });
  std::visit(Overloaded{[&](const Map& op) { key.emplace_back(static_cast<int64_t>(op.op)); },
                        [&](const Constant& op) {
                          key.emplace_back(reinterpret_cast<intptr_t>(op.bytes.get()));
                        },
                        [&](const Concat& op) { key.emplace_back(op.dim); },
                        [&](const Convolution& op) {
                          for (const auto* list : {&op.stride, &op.padding, &op.dilation, &op.size})
                            append(*list);
                          key.emplace_back(op.pools ? -static_cast<int64_t>(*op.pools) : op.groups);
                        },
                        [&](const Gather& op) { append(op.dims); },
                        [&](const Scatter& op) {
                          key.emplace_back(static_cast<int64_t>(op.op));
                          append(op.dims);
                        },
                        [&](const Reduce& op) {
                          key.emplace_back(static_cast<int64_t>(op.op));
                          append(op.dims);
                        },
                        [](const auto&) {}},
             node.op);
  return key;
}

struct FingerprintHash {
  size_t operator()(const std::vector<Expr>& key) const {
    size_t hash = 0;
    for (const Expr e : key) hash = hash * 1000003 + e.hash();
    return hash;
  }
};

/// A coordinate that can only be 0 moves nothing.
void drop_unit_coordinates(IndexMap& map, const Sizes& sizes) {
  for (Affine& dim : map.dims) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] == 1) dim.strides[i] = 0;
    }
  }
}

class Simplifier {
 public:
  Simplifier(const Graph& graph, bool keep_layouts)
      : out_(graph.without_nodes()),
        keep_layouts_(keep_layouts),
        renamed_(graph.values.size()),
        producers_(graph.values.size(), -1) {
    std::iota(renamed_.begin(), renamed_.end(), 0);
    for (const Node& node : graph.nodes) add(node);
    for (ValueId& id : out_.outputs) id = renamed_[id];
    for (ValueId& id : out_.saved) id = renamed_[id];
  }

  [[nodiscard]] Graph result() const { return prune(out_); }

 private:
  void add(Node node) {
    const auto apply_facts = [&](Expr& e) { e = out_.scope->simplify(e); };
    for (ValueId& id : node.operands) id = renamed_[id];
    for_each_expr(node.op, apply_facts);
    for (const ValueId id : node.results) {
      Value& value = out_.values[id];
      std::ranges::for_each(value.sizes, apply_facts);
      if (!keep_layouts_) value.packing = {contiguous_order(value.sizes.size())};
    }
    if (!has_effect(node)) {
      const ValueId id = node.results[0];
      if (node.is<View, Reshape>()) merge_views(node);
      if (is_identity(node)) {
        renamed_[id] = node.operands[0];
        return;
      }
      renamed_[id] = known_.try_emplace(fingerprint(out_, node), id).first->second;
      if (renamed_[id] != id) return;
    }
    for (const ValueId id : node.results) producers_[id] = static_cast<int>(out_.nodes.size());
    out_.nodes.push_back(std::move(node));
  }

  void merge_views(Node& node) {
    const Sizes& sizes = out_[node.results[0]].sizes;
    ValueId& operand = node.operands[0];
    const auto producer = [&]() -> const Node& { return out_.nodes[producers_[operand]]; };
    if (node.is<Reshape>()) {
      if (producer().is<Reshape>()) operand = producer().operands[0];
      const auto map = split_map(out_[operand].sizes, sizes);
      if (!map) return;
      node.op = View{*map};
    }
    IndexMap& map = std::get<View>(node.op).map;
    if (const auto* inner = producer().as<View>()) {
      map = compose(inner->map, map);
      operand = producer().operands[0];
    }
    drop_unit_coordinates(map, sizes);
  }

  [[nodiscard]] bool is_identity(const Node& node) const {
    if (node.operands.size() != 1) return false;
    if (node.is<Map>() && out_[node.results[0]].lies_in >= 0) return true;
    const Sizes& sizes = out_[node.results[0]].sizes;
    if (sizes != out_[node.operands[0]].sizes) return false;
    if (const auto* map = node.as<Map>())
      return map->op == PointOp::Copy && (!keep_layouts_ || is_idle_copy(node));
    if (!node.is<View>()) return false;
    IndexMap identity = IndexMap::identity(sizes.size());
    drop_unit_coordinates(identity, sizes);
    return node.as<View>()->map == identity;
  }

  /// An in-place op is recorded as a copy of its result, which may have the right layout already.
  [[nodiscard]] bool is_idle_copy(const Node& node) const {
    const Value& source = out_[node.operands[0]];
    return out_.nodes[producers_[node.operands[0]]].is<Scatter, Write, Library>() &&
           !source.is_alias && source.lies_in < 0 && source.packing.is_dense() &&
           source.packing.order == out_[node.results[0]].packing.order;
  }

  Graph out_;
  bool keep_layouts_;
  std::vector<ValueId> renamed_;
  std::vector<int> producers_;
  std::unordered_map<std::vector<Expr>, ValueId, FingerprintHash> known_;
};

}  // namespace

Graph simplify(const Graph& graph) { return Simplifier(graph, true).result(); }

Graph prune(const Graph& graph, const std::function<bool(const Node&)>& keep) {
  std::vector<bool> live(graph.values.size());
  for (const ValueId id : graph.outputs) live[id] = true;
  for (const ValueId id : graph.saved) live[id] = true;
  Graph out = graph.without_nodes();
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    if (std::ranges::none_of(node.results, [&](ValueId id) { return live[id]; }) && !keep(node))
      continue;
    for (const ValueId id : node.operands) live[id] = true;
    out.nodes.push_back(node);
  }
  std::ranges::reverse(out.nodes);
  return out;
}

std::string canonical_text(const Graph& graph) {
  // A view comes where it is first read, which depends on where the copies were. So each is moved
  // to just before its first reader.
  const Graph simple = Simplifier(graph, false).result();
  const std::vector<int> producers = simple.producers();
  std::vector<bool> placed(simple.nodes.size());
  Graph sorted = simple.without_nodes();
  const auto place_views = [&](const std::vector<ValueId>& operands) {
    for (ValueId id : operands) {
      const auto end = std::ssize(sorted.nodes);
      for (; simple.nodes[producers[id]].is<View, Reshape>() && !placed[producers[id]];
           id = simple.nodes[producers[id]].operands[0]) {
        placed[producers[id]] = true;
        sorted.nodes.insert(sorted.nodes.begin() + end, simple.nodes[producers[id]]);
      }
    }
  };
  for (const Node& node : simple.nodes) {
    if (node.is<View, Reshape>()) continue;
    place_views(node.operands);
    sorted.nodes.push_back(node);
  }
  place_views(simple.outputs);
  return to_string(sorted, {.layouts = false, .locations = false});
}

}  // namespace pliant::passes
