#include "passes/padding/pack.h"

#include <map>

#include "passes/padding/rows.h"

namespace pliant::passes::padding {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

class Packer {
 public:
  Packer(const Survey& survey, const Proof& proof, const Bounds& bounds)
      : survey_(survey),
        graph_(survey.graph),
        proof_(proof),
        bounds_(bounds),
        joint_(survey.joint),
        out_(joint_.graph = graph_.without_nodes()),
        emit_{out_},
        made_(graph_.values.size(), kNoValue) {}

  JointGraph run() && {
    const JointGraph& old = survey_.joint;
    const std::vector<bool> is_hoisted = hoisted();
    std::vector<size_t> moved(old.forward_nodes + 1);
    for (size_t n = 0; n < old.forward_nodes; ++n) {
      if (n == proof_.start) begin(is_hoisted);
      moved[n] = out_.nodes.size();
      if (!is_hoisted[n]) rewrite(n);
    }
    moved.back() = out_.nodes.size();
    for (ValueId& id : out_.outputs) id = proof_.partial[id] ? with_zeros(id) : id;
    joint_.forward_nodes = out_.nodes.size();
    for (auto& [nodes, keeps_products] : joint_.checkpoints)
      nodes = {moved[nodes.begin], moved[nodes.end]};
    for (JointGraph::Subgraph& subgraph : joint_.subgraphs) {
      if (!subgraph.keeps_saved) rewrite(subgraph);
    }
    return std::move(joint_);
  }

 private:
  [[nodiscard]] const Tokens& tokens_of(ValueId id) const { return proof_.partial[id]->tokens; }

  /// The nodes from the start on that the choice of rows needs. Inputs keep their order.
  [[nodiscard]] std::vector<bool> hoisted() const {
    std::vector<bool> marks(graph_.nodes.size());
    for (const ValueId id : inputs_of_rows(survey_, proof_, bounds_))
      marks[survey_.position(id)] = true;
    for (size_t n = survey_.joint.forward_nodes; n-- > 0;) {
      marks[n] = n >= proof_.start && (marks[n] || graph_.nodes[n].is<Input>());
      for (const ValueId id : graph_.nodes[n].operands) {
        if (marks[n]) marks[survey_.position(id)] = true;
      }
    }
    return marks;
  }

  void begin(const std::vector<bool>& is_hoisted) {
    for (size_t n = proof_.start; n < is_hoisted.size(); ++n) {
      if (is_hoisted[n]) out_.nodes.push_back(graph_.nodes[n]);
    }
    emit_.where = graph_.nodes[proof_.start].where;
    rows_ = choose_rows(emit_, survey_, proof_, bounds_);
    joint_.later_symbols.push_back(rows_.count);
  }

  // Between the two forms.

  [[nodiscard]] Sizes packed_sizes(const Split& split) const {
    Sizes sizes = {rows_.count};
    for (const int d : split.rest) sizes.push_back(split.sizes[d]);
    return sizes;
  }

  [[nodiscard]] Value packed_like(ValueId id, const Tokens& tokens) const {
    Value value{graph_[id].dtype, packed_sizes({tokens, graph_[id].sizes}), {{0}}};
    for (const int d : graph_[id].packing.order) value.packing.order.push_back(d + 1);
    return value;
  }

  ValueId packed(ValueId id, const Tokens& tokens) {
    if (graph_[id].sizes.empty()) return id;
    if (proof_.is_packed(id)) return made_[id];
    const auto key =
        std::tuple(id, tokens.sequence.dim, tokens.positions[0].dim, tokens.sequence.step == 1);
    if (const auto it = gathered_.find(key); it != gathered_.end()) return it->second;
    const Split split(tokens, graph_[id].sizes);
    const Value like = packed_like(id, tokens);
    std::vector<int> dims(split.sizes.size(), -1);
    for (size_t d = 0; d < split.rest.size(); ++d) dims[split.rest[d]] = static_cast<int>(d) + 1;
    const ValueId source = emit_.view(whole(id), split.map, split.sizes);
    Gather gather{IndexMap::following(like.sizes.size(), dims)};
    std::vector<ValueId> operands = {source};
    for (const auto& [axis, dim, index] :
         {std::tuple(tokens.sequence, split.sequence, rows_.sequences),
          std::tuple(tokens.positions[0], split.positions[0], rows_.positions)}) {
      if (!survey_.varies(id, axis.dim)) continue;
      gather.dims.push_back(dim);
      operands.push_back(emit_.spread(index, {0}, like.sizes));
    }
    return gathered_[key] = gather.dims.empty() ? emit_.view(source, gather.map, like.sizes)
                                                : emit_.add(gather, operands, like.dtype,
                                                            like.sizes, like.packing.order);
  }

  /// One of the tables of `rows_`, along the tokens of a split value.
  ValueId along(ValueId table, const Split& split, size_t position = 0) {
    const Sizes own = out_[table].sizes;
    const std::vector<int> dims = {split.sequence, split.positions[position]};
    IndexMap map = IndexMap::following(split.sizes.size(), dims);
    for (size_t d = 0; d < dims.size(); ++d) {
      // Where a size is broadcast after all, every row is live.
      if (own[d] != split.sizes[dims[d]])
        map.dims[d].strides[dims[d]] = select(eq(own[d], split.sizes[dims[d]]), 1, 0);
    }
    return emit_.view(table, map, split.sizes);
  }

  /// From a split value to one that is laid out as `like` is.
  ValueId joined(ValueId id, ValueId like) {
    const Value& value = graph_[like];
    const ValueId merged = emit_.add(Reshape{}, {id}, value.dtype, value.sizes);
    return emit_.add(Map{PointOp::Copy}, {merged}, value.dtype, value.sizes, value.packing.order);
  }

  /// With all rows, and eager's strides. Dead rows are zero if they must be, and else repeat a live
  /// one.
  ValueId whole(ValueId id) {
    if (!proof_.partial[id]) return id;
    if (!proof_.is_packed(id)) return made_[id];
    if (const auto it = unpacked_.find(id); it != unpacked_.end()) return it->second;
    const Node& node = survey_.producer(id);
    const DType dtype = graph_[id].dtype;
    if (node.is<View, Reshape>())
      return unpacked_[id] = emit_.add(node.op, {whole(node.operands[0])}, dtype, graph_[id].sizes);
    const Split split(tokens_of(id), graph_[id].sizes);
    std::vector<int> dims = split.rest;
    dims.insert(dims.begin(), -1);
    ValueId all = emit_.add(Gather{IndexMap::following(split.sizes.size(), dims), {0}},
                            {made_[id], along(rows_.slots, split)}, dtype, split.sizes);
    if (proof_.partial[id]->is_zero[0])
      all = emit_.map(PointOp::Select, {along(rows_.is_live, split), all, emit_.number(0, dtype)});
    return unpacked_[id] = joined(all, id);
  }

  ValueId with_zeros(ValueId id) {
    const Split split(tokens_of(id), graph_[id].sizes);
    ValueId all = emit_.view(whole(id), split.map, split.sizes);
    for (size_t p = 0; p < split.positions.size(); ++p) {
      all = emit_.map(PointOp::Select,
                      {along(rows_.is_needed, split, p), all, emit_.number(0, graph_[id].dtype)});
    }
    return joined(all, id);
  }

  // Nodes.

  void rewrite(size_t position) {
    if (!survey_.matters(position)) return;
    Node node = graph_.nodes[position];
    emit_.where = node.where;
    const ValueId id = node.results.empty() ? kNoValue : node.results[0];
    if (const auto total = proof_.totals.find(id); total != proof_.totals.end())
      return add_total(node, total->second);
    if (id != kNoValue && proof_.is_packed(id))
      return node.is<Library>() ? add_attention(node) : add_packed(std::move(node));
    for (ValueId& operand : node.operands) operand = whole(operand);
    if (node.is<Write>() && node.operands != graph_.nodes[position].operands)
      node.operands[1] = view_of(node.operands[0], position);
    for (ValueId& result : node.results) {
      if (proof_.partial[result]) result = made_[result] = out_.add_value(graph_[result]);
    }
    out_.nodes.push_back(std::move(node));
  }

  /// The target of the Write at this position, as a view of another base.
  ValueId view_of(ValueId base, size_t position) {
    const Node& write = graph_.nodes[position];
    std::vector<const Node*> views;
    for (ValueId id = write.operands[1]; id != write.operands[0]; id = views.back()->operands[0])
      views.push_back(&survey_.producer(id));
    for (const Node* view : std::views::reverse(views))
      base = emit_.add(view->op, {base}, out_[base].dtype, graph_[view->results[0]].sizes);
    return base;
  }

  /// A map between two values with the same tokens, as one between their packed forms.
  static IndexMap packed_map(const IndexMap& map, const Tokens& to, const Sizes& sizes) {
    IndexMap result{map.rank + 1, {Affine::unit(map.rank + 1, 0)}};
    for (Affine dim : map.dims) {
      for (const Axis& axis : to.axes()) {
        if (sizes[axis.dim + 1] == 1) dim.strides[axis.dim] = 0;
      }
      dim.strides.insert(dim.strides.begin(), 0);
      result.dims.push_back(std::move(dim));
    }
    return result;
  }

  void add_packed(Node node) {
    const ValueId id = node.results[0];
    const Tokens& tokens = tokens_of(id);
    const Value value = packed_like(id, tokens);
    const auto shift = [](std::vector<int>& dims) {
      for (int& dim : dims) ++dim;
    };
    std::visit(
        Overloaded{[&](View& op) { op.map = packed_map(op.map, tokens, value.sizes); },
                   [&](Gather& op) {
                     op.map = packed_map(op.map, tokens, value.sizes);
                     shift(op.dims);
                   },
                   [&](Reduce& op) { shift(op.dims); }, [](Concat& op) { ++op.dim; }, [](auto&) {}},
        node.op);
    if (node.is<Write>()) {
      pack_write(node, tokens, value);
    } else {
      for (ValueId& operand :
           std::span(node.operands).first(node.is<Matmul>() ? 1 : node.operands.size()))
        operand = packed(operand, tokens);
    }
    node.results[0] = made_[id] = out_.add_value(value);
    out_.nodes.push_back(std::move(node));
  }

  void pack_write(Node& node, const Tokens& tokens, const Value& like) {
    const ValueId target = node.operands[1];
    const IndexMap& map = survey_.producer(target).as<View>()->map;
    const Tokens inner =
        through_view(tokens, graph_[node.operands[0]].sizes, map, graph_[target].sizes)->tokens;
    const Sizes sizes = packed_like(target, inner).sizes;
    ValueId base = packed(node.operands[0], tokens);
    if (!proof_.is_packed(node.operands[0]))
      base = emit_.add(Map{PointOp::Copy}, {base}, like.dtype, like.sizes, like.packing.order);
    const ValueId value = packed(node.operands[2], inner);
    node.operands = {base, emit_.view(base, packed_map(map, inner, sizes), sizes), value};
  }

  /// A sum over all tokens, such as the gradient of a bias or of a weight.
  void add_total(const Node& node, Tokens tokens) {
    const ValueId id = node.results[0];
    if (const auto* reduce = node.as<Reduce>()) {
      std::vector<int> dims = {0};
      for (const int dim : reduce->dims) dims.push_back(dim + 1);
      const ValueId total = emit_.reduce(reduce->op, made_[node.operands[0]], dims);
      std::vector<int> kept = contiguous_order(graph_[id].sizes.size());
      kept.insert(kept.begin(), -1);
      out_.nodes.push_back(
          {Map{PointOp::Copy}, {emit_.spread(total, kept, graph_[id].sizes)}, {id}, node.where});
      return;
    }
    std::vector<ValueId> operands;
    for (const ValueId operand : node.operands) {
      Sizes sizes = graph_[operand].sizes;
      const int depth = static_cast<int>(sizes.size() - 1 - operands.size());
      tokens.sequence.dim = tokens.positions[0].dim = depth;
      std::vector<int> dims = contiguous_order(sizes.size());
      dims[depth] = -1;
      dims.insert(dims.begin(), depth);
      sizes[depth] = rows_.count;
      operands.push_back(emit_.spread(packed(operand, tokens), dims, sizes));
    }
    out_.nodes.push_back({Matmul{}, operands, {id}, node.where});
  }

  /// The operators take `[live tokens, heads, width]`.
  void add_attention(const Node& node) {
    const Tokens& tokens = tokens_of(node.results[0]);
    const auto jagged = [&](ValueId id) {
      Sizes sizes = {rows_.count, graph_[id].sizes[1]};
      if (graph_[id].sizes.size() == 4) sizes.push_back(graph_[id].sizes[3]);
      return sizes;
    };
    const bool is_backward = is_masked_attention_backward(node);
    std::vector<ValueId> operands;
    for (const ValueId id : node.operands) {
      std::vector<int> dims = {0, -1, 1, -1, 2};
      dims.resize(graph_[id].sizes.size() + 1);
      operands.push_back(operands.size() == kMask + (is_backward ? 1U : 0U)
                             ? id
                             : emit_.spread(packed(id, tokens), dims, jagged(id)));
    }
    Operator op = *callee_of(node)->as<Operator>();
    op.name = is_backward ? "pliant::_packed_attention_backward" : "pliant::_packed_attention";
    for (const ValueId index : {rows_.sequences, rows_.positions}) {
      op.arguments.push_back({Argument::Tensor{operands.size()}});
      operands.push_back(index);
    }
    std::vector<Value> results;
    for (const ValueId id : node.results) results.push_back({graph_[id].dtype, jagged(id)});
    const std::vector<ValueId> made =
        emit_.call({op}, operands, node.as<Library>()->numbers, results);
    for (size_t i = 0; i < made.size(); ++i) {
      const ValueId id = node.results[i];
      std::vector<int> dims = {0, 2, 4};
      dims.resize(results[i].sizes.size());
      made_[id] = emit_.spread(made[i], dims, packed_like(id, tokens).sizes);
    }
  }

  // The backward.

  void rewrite(JointGraph::Subgraph& subgraph) {
    // What another part of the backward has made is not at hand.
    const auto forget = [&](const auto& entry) {
      return std::cmp_greater_equal(entry.second, forward_values_);
    };
    if (forward_values_ == 0) forward_values_ = out_.values.size();
    std::erase_if(gathered_, forget);
    std::erase_if(unpacked_, forget);

    const JointGraph::Span nodes = std::exchange(subgraph.nodes, {out_.nodes.size()});
    std::multimap<size_t, std::pair<ValueId, const Tokens*>> checks;
    for (const auto& [id, tokens] : proof_.silent)
      checks.emplace(survey_.position(id), std::pair(id, &tokens));
    for (const ValueId id : bounds_.gradients)
      checks.emplace(survey_.position(id), std::pair(id, nullptr));
    ValueId failed = kNoValue;
    for (size_t n = nodes.begin; n < nodes.end; ++n) {
      rewrite(n);
      for (auto [it, end] = checks.equal_range(n); it != end; ++it) {
        const auto [id, tokens] = it->second;
        const ValueId faults = tokens != nullptr ? in_dead_rows(id, *tokens) : too_large(id);
        const size_t rank = out_[faults].sizes.size();
        const ValueId found =
            emit_.spread(emit_.any(faults, contiguous_order(rank)), std::vector(rank, -1), {});
        failed = failed == kNoValue ? found : emit_.map(PointOp::Max, {failed, found});
      }
    }
    for (ValueId& id : subgraph.gradients) id = id != kNoValue ? whole(id) : id;
    if (failed != kNoValue) {
      const Expr symbol = emit_.declare("reaches_padding", 0);
      out_.nodes.push_back({Bind{symbol}, {failed}, {}, emit_.where});
      const Expr all = proof_.batch.count * proof_.batch.length;
      subgraph.premises.push_back(
          {le(symbol, 0) || eq(rows_.count, all), Check::Kind::Branch, emit_.where});
    }
    subgraph.nodes.end = out_.nodes.size();
  }

  ValueId in_dead_rows(ValueId id, const Tokens& tokens) {
    const Split split(tokens, graph_[id].sizes);
    const ValueId is_set = emit_.cast(emit_.view(id, split.map, split.sizes), DType::Bool);
    return emit_.map(PointOp::And,
                     {is_set, emit_.map(PointOp::Not, {along(rows_.is_live, split)})});
  }

  ValueId too_large(ValueId id) {
    const DType dtype = math_type(graph_[id].dtype);
    const ValueId size =
        emit_.map(PointOp::Abs, {emit_.cast(proof_.partial[id] ? made_[id] : id, dtype)});
    return emit_.map(PointOp::Not,
                     {emit_.map(PointOp::Lt, {size, emit_.number(kGradientLimit, dtype)})});
  }

  const Survey& survey_;
  const Graph& graph_;
  const Proof& proof_;
  const Bounds& bounds_;
  JointGraph joint_;
  Graph& out_;
  Emitter emit_;
  Rows rows_{};
  size_t forward_values_ = 0;
  std::vector<ValueId> made_;  // for each partial value
  std::map<std::tuple<ValueId, int, int, bool>, ValueId> gathered_;
  std::unordered_map<ValueId, ValueId> unpacked_;
};

}  // namespace

JointGraph pack(const Survey& survey, const Proof& proof, const Bounds& bounds) {
  return Packer(survey, proof, bounds).run();
}

}  // namespace pliant::passes::padding
