#include "passes/fuse.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "passes/loop.h"

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

constexpr size_t kMaxNests = 16;  // more would push a block of rows out of the cache

/// The dimension of its buffer that an access moves along with this loop, and with nothing else.
int row_dimension(const Access& access, size_t loop) {
  if (!access.coordinates) return -1;
  const IndexMap& map = *access.coordinates;
  int found = -1;
  for (size_t d = 0; d < map.dims.size(); ++d) {
    if (map.dims[d].strides[loop] == 0) continue;
    if (found >= 0 || map.dims[d] != Affine::unit(map.rank, loop)) return -1;
    found = static_cast<int>(d);
  }
  return found;
}

/// A kernel under construction.
struct Group {
  std::vector<Loop> loops;
  size_t shared = 0;
  std::optional<size_t> in_place;

  /// How many outer loops would still be shared if `next` joined.
  [[nodiscard]] size_t shared_with(const Loop& next) const {
    size_t depth = 0;
    const size_t limit = std::min(shared, next.parallel_depth());
    while (depth < limit && loops[0].extents()[depth] == next.extents()[depth] &&
           keeps_rows(next, depth))
      ++depth;
    return depth;
  }

  [[nodiscard]] bool keeps_rows(const Loop& next, size_t depth) const {
    for (const Loop& loop : loops) {
      for (const Access& write : loop.accesses()) {
        if (!write.writes) continue;
        for (const Access& use : next.accesses()) {
          if (use.cursor.buffer != write.cursor.buffer) continue;
          const int dim = row_dimension(write, depth);
          if (dim < 0 || dim != row_dimension(use, depth)) return false;
        }
      }
    }
    return true;
  }

  /// On a GPU, the threads of a row combine what they have into one total for each reduction.
  [[nodiscard]] bool suits_device(const Loop& next, size_t depth) const {
    const auto reduces_whole_rows = [&](const Loop& loop) {
      return !loop.reduced() ||
             std::ranges::all_of(*loop.reduced() | std::views::drop(depth), std::identity());
    };
    return next.device() == Device::Cpu ||
           (reduces_whole_rows(next) && std::ranges::all_of(loops, reduces_whole_rows));
  }

  bool admit(const Loop& next, bool depends) {
    if (next.device() != loops[0].device()) return false;
    const size_t depth = shared_with(next);
    const bool has_rows = depth > 0 && suits_device(next, depth);
    if (loops.back().can_absorb(next) && (has_rows || loops.size() == 1)) {
      loops.back().absorb(next);
    } else if (depends && has_rows && loops.size() < kMaxNests) {
      loops.push_back(next);
    } else {
      return false;
    }
    shared = depth;
    return true;
  }
};

class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph), analysis_(graph), written_at_(graph.values.size(), -1) {
    for (size_t n = 0; n < graph.nodes.size(); ++n) add(n);
  }

  Schedule finish() {
    find_readers();
    Schedule schedule;
    for (const auto& step : steps_) {
      if (const auto* group = std::get_if<Group>(&step)) {
        schedule.emplace_back(finish(*group));
      } else {
        schedule.emplace_back(std::get<Unfused>(step));
      }
    }
    return schedule;
  }

 private:
  void add(size_t n) {
    const Node& node = graph_.nodes[n];
    if (is_given(node)) {
      allocated_.insert(node.results[0]);  // all are there from the start
      return;
    }
    if (is_unfused(node)) {
      for (const ValueId id : node.results) written_at_[id] = last() + 1;
      steps_.emplace_back(Unfused{n});
      // These may bind symbols, and so bring checks that all later loops rely on.
      if (node.is<Library, Bind>()) barrier_ = last();
      return;
    }
    const ValueId id = node.results[0];
    if (!analysis_.realization.is_realized[id]) return;
    if (const auto* reduce = node.as<Reduce>()) {
      add_reduce(node, *reduce);
    } else if (const auto* concat = node.as<Concat>()) {
      add_concat(node, concat->dim);
    } else if (node.is<Write>()) {
      add_write(n);
    } else if (const auto* scatter = node.as<Scatter>()) {
      add_scatter(n, *scatter);
    } else {
      schedule(Loop(analysis_, whole(id, id)));
    }
  }

  [[nodiscard]] int last() const { return static_cast<int>(steps_.size()) - 1; }

  [[nodiscard]] Assignment through(ValueId buffer, const IndexMap& map, const Sizes& domain,
                                   ValueId source) const {
    return {.domain = domain,
            .order = graph_[buffer].packing.order,
            .source = source,
            .defines = source == buffer,
            .buffer = buffer,
            .coordinates = map,
            .address = compose(analysis_.places[buffer].layout, map)};
  }

  [[nodiscard]] Assignment whole(ValueId buffer, ValueId source) const {
    const Sizes& sizes = graph_[buffer].sizes;
    return through(buffer, IndexMap::identity(sizes.size()), sizes, source);
  }

  void add_reduce(const Node& node, const Reduce& reduce) {
    const Sizes& domain = graph_[node.operands[0]].sizes;
    std::vector<int> coordinates = contiguous_order(domain.size());
    for (const int dim : reduce.dims) coordinates[dim] = -1;
    Assignment assignment = through(
        node.results[0], IndexMap::following(domain.size(), coordinates), domain, node.operands[0]);
    assignment.combine = reduce.op;
    schedule(Loop(analysis_, assignment));
  }

  void add_concat(const Node& node, int dim) {
    IndexMap map = IndexMap::identity(graph_[node.results[0]].sizes.size());
    for (const ValueId piece : node.operands) {
      schedule(Loop(analysis_, through(node.results[0], map, graph_[piece].sizes, piece)));
      map.dims[dim].offset = map.dims[dim].offset + graph_[piece].sizes[dim];
    }
  }

  /// Where `target`, a view of an older version, lies in `buffer`.
  [[nodiscard]] Affine replay_views(ValueId target, ValueId buffer) const {
    std::vector<const Node*> views;
    for (; analysis_.producer(target).is<View, Reshape>(); target = views.back()->operands[0]) {
      views.push_back(&analysis_.producer(target));
    }
    Placement at = analysis_.places[buffer];
    for (size_t i = views.size(); i-- > 0;) {
      auto next = place(graph_, *views[i], views[i]->results[0], at);
      if (!next) throw std::logic_error("a write goes through a reshape that may be a copy");
      at = std::move(*next);
    }
    return at.layout;
  }

  void add_write(size_t n) {
    const Node& node = graph_.nodes[n];
    const ValueId id = node.results[0];
    const Sizes& domain = graph_[node.operands[1]].sizes;
    const Affine address = replay_views(node.operands[1], id);
    if (is_done_write(node)) return;
    add_update(n, Loop(analysis_, {.domain = domain,
                                   .order = pointwise_order(domain, {address.strides}),
                                   .source = node.operands[2],
                                   .buffer = analysis_.places[id].root,
                                   .address = address}));
  }

  void add_scatter(size_t n, const Scatter& scatter) {
    const Node& node = graph_.nodes[n];
    const Sizes& domain = graph_[node.operands[1]].sizes;
    const auto& [buffer, layout] = analysis_.places[node.results[0]];
    add_update(
        n, Loop(analysis_,
                {.domain = domain,
                 .order = contiguous_order(domain.size()),
                 .source = node.operands[1],
                 .buffer = buffer,
                 .address = compose(layout, scatter.map),
                 .combine = scatter.op == PointOp::Copy ? std::nullopt : std::optional(scatter.op),
                 .indices = indices_of(node, scatter.dims, layout)}));
  }

  /// Node `n` yields its first operand, changed by the loop.
  void add_update(size_t n, const Loop& update) {
    const ValueId base = graph_.nodes[n].operands[0];
    const ValueId id = graph_.nodes[n].results[0];
    const bool in_place = graph_[id].lies_in >= 0;
    if (in_place) {
      if (!reads_in_step(analysis_.places[id].root, n, update))
        throw std::logic_error("a write in place reads what it has written");
    } else if (can_overwrite(base, n, update)) {
      taken_over_[id] = base;
    } else {
      schedule(Loop(analysis_, whole(id, base)));
    }
    open_group(update);
    if (in_place) std::get<Group>(steps_.back()).in_place = n;
    barrier_ = last();  // the loop reads one name of its buffer and writes another
  }

  /// Whether node `n` may write in the memory of `base`: it is the plan's own and is not read
  /// again.
  [[nodiscard]] bool can_overwrite(ValueId base, size_t n, const Loop& update) const {
    const Realization& realization = analysis_.realization;
    if (!realization.is_realized[base] || realization.last_read[base] > n ||
        analysis_.producer(analysis_.places[base].root).is<Input, Constant, Library>() ||
        graph_[base].packing.order != graph_[graph_.nodes[n].results[0]].packing.order) {
      return false;
    }
    const auto is_alias = [&](const Access& read) {
      return read.cursor.buffer != kNoValue && graph_[read.cursor.buffer].is_alias;
    };
    return std::ranges::none_of(update.accesses(), is_alias) && reads_in_step(base, n, update);
  }

  /// Whether the update of node `n` reads no element of a buffer but the one that it writes.
  [[nodiscard]] bool reads_in_step(ValueId buffer, size_t n, const Loop& update) const {
    if (std::ranges::count(update.extents(), Expr(0)) > 0) return true;
    const auto address_of = [&](const Access& access) {
      Affine address = access.cursor.address;
      for (size_t d = 0; d < address.strides.size(); ++d) {
        if (graph_.scope->range(update.extents()[d]).high <= 1) address.strides[d] = 0;
      }
      return address;
    };
    return std::ranges::all_of(update.accesses(), [&](const Access& read) {
      return read.writes || read.cursor.buffer != buffer ||
             (graph_.nodes[n].is<Write>() && !read.is_indexed &&
              address_of(read) == address_of(update.accesses().back()));
    });
  }

  /// Puts a loop with the last of its producers if it can go there, else at the end.
  void schedule(const Loop& loop) {
    int latest = -1;
    for (const Access& access : loop.accesses()) {
      if (access.cursor.buffer != kNoValue)
        latest = std::max(latest, written_at_[access.cursor.buffer]);
    }
    for (const int at : {latest, last()}) {
      auto* group = at > barrier_ ? std::get_if<Group>(&steps_[at]) : nullptr;
      if (group != nullptr && group->admit(loop, at == latest)) {
        written_at_[loop.accesses().back().cursor.buffer] = at;
        return;
      }
    }
    open_group(loop);
  }

  void open_group(const Loop& loop) {
    steps_.emplace_back(Group{{loop}, loop.parallel_depth()});
    written_at_[loop.accesses().back().cursor.buffer] = last();
  }

  void find_readers() {
    const auto expose = [&](ValueId id) {
      needed_.insert(analysis_.places[id].root);
      exposed_.insert(analysis_.places[id].root);
    };
    std::ranges::for_each(graph_.outputs, expose);
    std::ranges::for_each(graph_.saved, expose);
    for (const auto& [id, base] : taken_over_) std::ranges::for_each(std::array{id, base}, expose);
    std::unordered_map<ValueId, const Group*> home;
    for (const auto& step : steps_) {
      const auto* group = std::get_if<Group>(&step);
      if (group == nullptr) {
        std::ranges::for_each(graph_.nodes[std::get<Unfused>(step).node].operands, expose);
        continue;
      }
      for (const Loop& loop : group->loops) {
        for (const Access& access : loop.accesses()) {
          const ValueId buffer = access.cursor.buffer;
          if (!access.writes) needed_.insert(buffer);
          if (home.try_emplace(buffer, group).first->second != group) exposed_.insert(buffer);
        }
      }
    }
  }

  Kernel finish(const Group& group) {
    Kernel kernel{.shared = group.loops.size() > 1 ? group.shared : 0,
                  .in_place = group.in_place,
                  .device = group.loops[0].device()};
    std::unordered_map<ValueId, Affine> scratch_layouts;
    for (const Loop& loop : group.loops) {
      for (const Access& access : loop.accesses()) {
        const ValueId id = access.cursor.buffer;
        if (!access.writes || !needed_.contains(id) || !allocated_.insert(id).second) continue;
        if (exposed_.contains(id)) {
          kernel.results.emplace_back(id, taken_over_.contains(id) ? taken_over_[id] : kNoValue);
          continue;
        }
        Sizes row = graph_[id].sizes;
        for (size_t i = 0; i < kernel.shared; ++i) row[row_dimension(access, i)] = 1;
        Affine& layout = scratch_layouts[id] = layout_of(graph_[id].packing, row);
        for (size_t i = 0; i < kernel.shared; ++i) {
          layout.strides[row_dimension(access, i)] = i + 1 == kernel.shared ? product(row) : 0;
        }
        kernel.scratch.push_back({id, product(row)});
      }
    }
    for (const Loop& loop : group.loops) {
      LoopNest nest = loop.finish([&](ValueId id) { return needed_.contains(id); },
                                  [&](const Access& access) {
                                    const auto it = scratch_layouts.find(access.cursor.buffer);
                                    if (it == scratch_layouts.end() || !access.coordinates)
                                      return access.cursor.address;
                                    return compose(it->second, *access.coordinates);
                                  });
      if (!nest.body.empty()) kernel.nests.push_back(std::move(nest));
    }
    return kernel;
  }

  const Graph& graph_;
  Analysis analysis_;
  std::vector<std::variant<Group, Unfused>> steps_;
  std::vector<int> written_at_;  // by buffer: the last step that writes it
  int barrier_ = -1;             // no loop may join this step or an earlier one
  std::unordered_map<ValueId, ValueId> taken_over_;
  std::unordered_set<ValueId> needed_;   // buffers that are loaded or handed on
  std::unordered_set<ValueId> exposed_;  // buffers that more than one step touches
  std::unordered_set<ValueId> allocated_;
};

}  // namespace

Schedule fuse(const Graph& graph) { return Fuser(graph).finish(); }

}  // namespace pliant::passes
