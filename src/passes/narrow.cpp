#include "passes/narrow.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "passes/simplify.h"

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

struct Slice {
  size_t dim;
  Expr start;
  Expr length;

  [[nodiscard]] Slice along(size_t other) const { return {other, start, length}; }
  friend bool operator==(const Slice&, const Slice&) = default;
};
/// The part of a value that is needed. Nothing stands for all of it.
using Needed = std::optional<Slice>;

IndexMap shifted(size_t rank, const Slice& slice) {
  IndexMap map = IndexMap::identity(rank);
  map.dims[slice.dim].offset = slice.start;
  return map;
}

class Narrower {
 public:
  explicit Narrower(const Graph& graph) : graph_(graph), needs_(graph.values.size()) {
    for (const ValueId id : graph.outputs) need(id, {}, true);
    for (const ValueId id : graph.saved) need(id, {}, true);
    for (const Node& node : std::views::reverse(graph.nodes)) visit(node);
  }

  [[nodiscard]] Graph result() const {
    if (std::ranges::none_of(needs_, [](const Need& need) { return need.part.has_value(); }))
      return graph_;
    Graph out = graph_.without_nodes();
    for (const Node& node : graph_.nodes) rewrite(node, out);
    return simplify(out);
  }

 private:
  struct Need {
    bool is_read = false;
    bool shows_strides = false;  // to the caller or a library, so they must stay eager's
    Needed part;
  };

  void need(ValueId id, const Needed& part, bool shows_strides) {
    Need& all = needs_[id];
    all.part = !std::exchange(all.is_read, true) || all.part == part ? part : std::nullopt;
    all.shows_strides |= shows_strides;
  }

  void visit(const Node& node) {
    for (const ValueId id : node.results) {
      if (Needed& part = needs_[id].part; part && !can_narrow(node, *part)) part.reset();
    }
    const bool shows_strides = node.is<Library, Write>() ||
                               (node.is<View, Reshape>() && needs_[node.results[0]].shows_strides);
    for (size_t i = 0; i < node.operands.size(); ++i)
      need(node.operands[i], shows_strides ? std::nullopt : part_read(node, i), shows_strides);
  }

  [[nodiscard]] bool can_narrow(const Node& node, const Slice& slice) const {
    const Value& result = graph_[node.results[0]];
    if (!result.packing.is_dense()) return false;
    if (const auto* reduce = node.as<Reduce>())
      return std::ranges::count(reduce->dims, slice.dim) == 0;
    if (!node.is<Reshape>()) return node.is<Map, View, Matmul>();
    const auto leading = std::views::take(slice.dim + 1);
    return std::ranges::equal(result.sizes | leading, graph_[node.operands[0]].sizes | leading);
  }

  /// What a node reads of its operand `i`, to make what is needed of its result.
  [[nodiscard]] Needed part_read(const Node& node, size_t i) const {
    if (node.is<View>()) return part_viewed(node);
    if (node.results.empty()) return {};
    const Needed& part = needs_[node.results[0]].part;
    const size_t rank = graph_[node.operands[i]].sizes.size();
    if (!part || rank == 0) return {};
    if (!node.is<Matmul>()) return part;
    const size_t from_end = graph_[node.results[0]].sizes.size() - part->dim;
    if (from_end == 1) return i == 0 ? Needed() : part->along(rank - 1);
    return i == 0 || (from_end > 2 && rank > 2) ? part : Needed();
  }

  [[nodiscard]] Needed part_viewed(const Node& node) const {
    const IndexMap& map = node.as<View>()->map;
    const Sizes& from = graph_[node.operands[0]].sizes;
    const Sizes& to = graph_[node.results[0]].sizes;
    if (const Needed& part = needs_[node.results[0]].part) {
      for (size_t d = 0; d < from.size(); ++d) {
        if (map.dims[d] == Affine::unit(map.rank, part->dim) && from[d] == to[part->dim])
          return part->along(d);
      }
    }
    for (size_t d = 0; d < from.size(); ++d) {
      const Affine steps{0, map.dims[d].strides};
      const size_t moving = std::ranges::find(steps.strides, Expr(1)) - steps.strides.begin();
      const bool moves = moving < map.rank;
      if (steps != (moves ? Affine::unit(map.rank, moving) : Affine::zero(map.rank))) continue;
      if (Needed part = within(from[d], {d, map.dims[d].offset, moves ? to[moving] : 1}))
        return part;
    }
    return {};
  }

  /// Keeps a slice in bounds, which that of an empty view need not be.
  [[nodiscard]] Needed within(Expr size, const Slice& slice) const {
    // A number that depends on data may be bound only after the value is made.
    const std::array numbers = {size, slice.start, slice.length};
    if (slice.length == size || !std::ranges::all_of(numbers, shape::is_known_on_entry)) return {};
    shape::Scope& scope = *graph_.scope;
    const Expr length = scope.simplify(min(slice.length, size));
    if (length == size) return {};
    return Slice{slice.dim, scope.simplify(max(min(slice.start, size - length), 0)), length};
  }

  void rewrite(const Node& original, Graph& out) const {
    Node node = original;
    const Needed made = node.results.empty() ? Needed() : needs_[node.results[0]].part;
    if (auto* view = std::get_if<View>(&node.op)) {
      if (made) view->map = compose(view->map, shifted(view->map.rank, *made));
      if (const Needed& held = needs_[node.operands[0]].part)
        view->map.dims[held->dim].offset = view->map.dims[held->dim].offset - held->start;
    } else if (made) {
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const Needed read = part_read(original, i);
        ValueId& id = node.operands[i];
        if (!read || needs_[id].part) continue;
        Sizes sizes = graph_[id].sizes;
        sizes[read->dim] = read->length;
        id = out.add(View{shifted(sizes.size(), *read)}, {id}, graph_[id].dtype, sizes, {},
                     node.where);
      }
    }
    if (made) out.values[node.results[0]].sizes[made->dim] = made->length;
    out.nodes.push_back(std::move(node));
  }

  const Graph& graph_;
  std::vector<Need> needs_;
};

}  // namespace

Graph narrow_to_slices(const Graph& graph) { return Narrower(graph).result(); }

}  // namespace pliant::passes
