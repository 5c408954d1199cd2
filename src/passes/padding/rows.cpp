#include "passes/padding/rows.h"

namespace pliant::passes::padding {

using namespace ir;  // NOLINT(google-build-using-namespace)

ValueId Emitter::add(Op op, std::vector<ValueId> operands, DType dtype, Sizes sizes, Order order) {
  return graph.add(std::move(op), std::move(operands), dtype, std::move(sizes), std::move(order),
                   where);
}

ValueId Emitter::number(double value, DType dtype) {
  return add(Fill{Expr::real(value)}, {}, dtype, {});
}

ValueId Emitter::map(PointOp op, std::vector<ValueId> operands) {
  const DType dtype =
      info(op).signature == Signature::Compare ? DType::Bool : graph[operands.back()].dtype;
  const Value first = graph[operands[0]];
  return add(Map{op}, std::move(operands), dtype, first.sizes);
}

ValueId Emitter::cast(ValueId id, DType dtype) {
  return graph[id].dtype == dtype ? id : add(Map{PointOp::Cast}, {id}, dtype, graph[id].sizes);
}

ValueId Emitter::view(ValueId id, IndexMap map, Sizes sizes) {
  return add(View{std::move(map)}, {id}, graph[id].dtype, std::move(sizes));
}

ValueId Emitter::spread(ValueId id, const std::vector<int>& dims, const Sizes& sizes) {
  return view(id, IndexMap::following(sizes.size(), dims), sizes);
}

ValueId Emitter::reduce(PointOp op, ValueId id, std::vector<int> dims) {
  Sizes sizes = graph[id].sizes;
  for (const int d : dims) sizes[d] = 1;
  return dims.empty() ? id
                      : add(Reduce{op, std::move(dims)}, {id}, graph[id].dtype, std::move(sizes));
}

ValueId Emitter::any(ValueId id, std::vector<int> dims) {
  const ValueId greatest = reduce(PointOp::Max, cast(id, DType::I32), std::move(dims));
  return map(PointOp::Max, {greatest, number(0, DType::I32)});  // there may be no elements
}

std::vector<ValueId> Emitter::call(Callee callee, std::vector<ValueId> operands,
                                   std::vector<Expr> numbers, std::vector<Value> results) {
  Node node{Library(std::move(callee), std::move(numbers)), std::move(operands), {}, where};
  for (Value& value : results) {
    value.packing = {contiguous_order(value.sizes.size())};
    value.declared = value.sizes;
    node.results.push_back(graph.add_value(std::move(value)));
  }
  return graph.nodes.emplace_back(std::move(node)).results;
}

Expr Emitter::declare(const std::string& name, int64_t hint) {
  // A capture counts its producers upwards from 0.
  const int producer = -1 - static_cast<int>(graph.scope->symbols().size());
  return graph.scope->declare(shape::Computed{producer, shape::Field::Value, 0}, name,
                              shape::Type::Int, hint, {.low = 0});
}

namespace {

/// Makes each Need a `[sequences, length]` of bools.
class NeedMaker {
 public:
  NeedMaker(Emitter& emit, const Survey& survey, Bounds& bounds)
      : emit_(emit), graph_(emit.graph), survey_(survey), bounds_(bounds) {}

  ValueId make(const Need& need) {
    if (need.kind == Need::Kind::Picked) return picked(need);
    if (need.kind == Need::Kind::Keys) return visible(need);
    const Split split(need.tokens, graph_[need.value].sizes);
    const ValueId marks = table(emit_.view(need.value, split.map, split.sizes), split);
    const ValueId is_set = emit_.cast(marks, DType::Bool);
    return need.kind == Need::Kind::Nonzero ? is_set : emit_.map(PointOp::Not, {is_set});
  }

 private:
  /// The first element for each token.
  ValueId table(ValueId id, const Split& split) {
    std::vector<int> dims(split.sizes.size(), -1);
    dims[split.sequence] = 0;
    dims[split.positions[0]] = 1;
    return emit_.spread(id, dims, {split.sizes[split.sequence], split.sizes[split.positions[0]]});
  }

  ValueId visible(const Need& need) {
    Split split(need.tokens, graph_[need.value].sizes);
    const std::span in = survey_.producer(need.value).operands;
    const std::vector<ValueId> parts =
        need.hiding == 0 ? std::vector{need.value} : std::vector{in[0], in[need.hiding]};
    std::vector<int> others;
    for (size_t d = 0; d < split.rest.size(); ++d) {
      const auto varies = [&](ValueId id) { return survey_.varies(id, static_cast<int>(d)); };
      if (std::ranges::none_of(parts, varies))
        split.sizes[split.rest[d]] = min(split.sizes[split.rest[d]], 1);
      if (split.sizes[split.rest[d]] != 1) others.push_back(split.rest[d]);
    }
    const auto cut = [&](ValueId id) {
      return graph_[id].sizes.empty() ? id : emit_.view(id, split.map, split.sizes);
    };
    ValueId mask = cut(parts[0]);
    if (need.hiding != 0) {
      std::vector<ValueId> operands(3, emit_.number(0, graph_[need.value].dtype));
      operands[0] = mask;
      operands[need.hiding] = cut(parts[1]);
      mask = emit_.map(PointOp::Select, operands);
    }
    if (is_float(graph_[mask].dtype)) {
      mask = emit_.cast(mask, math_type(graph_[mask].dtype));
      const DType dtype = graph_[mask].dtype;
      const ValueId top = emit_.reduce(PointOp::Max, mask, split.positions);
      if (need.needs_a_key) bounds_.require_within(bounds_.measure(top), greatest(dtype));
      std::vector<int> dims = contiguous_order(split.sizes.size());
      dims[split.positions[0]] = -1;
      const ValueId raised = emit_.map(PointOp::Add, {mask, emit_.number(kHidingGap, dtype)});
      mask = emit_.map(PointOp::Not,
                       {emit_.map(PointOp::Lt, {raised, emit_.spread(top, dims, split.sizes)})});
    }
    return emit_.cast(table(emit_.any(mask, others), split), DType::Bool);
  }

  /// Picks the same from the numbers of the tokens, and marks those.
  ValueId picked(const Need& need) {
    const Node& node = survey_.producer(need.value);
    const auto& [sequence, positions] = need.tokens;
    const Sizes both = {sequence.extent, positions[0].extent};
    const ValueId numbers = emit_.add(Iota{{0, {both[1], 1}}}, {}, DType::I64, both);
    std::vector<ValueId> operands = node.operands;
    operands[0] =
        emit_.spread(numbers, {sequence.dim, positions[0].dim}, Sizes(graph_[operands[0]].sizes));
    const Sizes sizes = graph_[need.value].sizes;
    const ValueId read = emit_.add(node.op, operands, DType::I64, sizes);
    const ValueId none = emit_.add(Fill{0}, {}, DType::Bool, {product(both)});
    const ValueId marks = emit_.add(
        Scatter{PointOp::Copy, IndexMap::following(sizes.size(), {-1}), {0}},
        {none, emit_.add(Fill{1}, {}, DType::Bool, sizes), read}, DType::Bool, {product(both)});
    return emit_.view(marks, {2, {{0, {both[1], 1}}}}, both);
  }

  Emitter& emit_;
  const Graph& graph_;
  const Survey& survey_;
  Bounds& bounds_;
};

}  // namespace

std::vector<ValueId> inputs_of_rows(const Survey& survey, const Proof& proof,
                                    const Bounds& bounds) {
  std::vector<ValueId> ids = bounds.measured;
  for (const Need& need : proof.needs) {
    const std::vector<ValueId>& in = survey.producer(need.value).operands;
    if (need.kind == Need::Kind::Picked) {
      ids.insert(ids.end(), in.begin() + 1, in.end());
    } else if (need.hiding != 0) {
      ids.insert(ids.end(), {in[0], in[need.hiding]});
    } else {
      ids.push_back(need.value);
    }
  }
  return ids;
}

Rows choose_rows(Emitter& emit, const Survey& survey, const Proof& proof, Bounds bounds) {
  std::vector<ValueId> operands;
  const auto tensors = [&](const std::vector<ValueId>& ids) {
    Argument::Items holes;
    for (const ValueId id : ids) {
      holes.all.push_back({Argument::Tensor{operands.size()}});
      operands.push_back(id);
    }
    return Argument{holes};
  };
  std::vector<Expr> numbers;
  const auto number = [&](Expr e) {
    if (e.is_constant() && e.type() == shape::Type::Float) return Argument{e.real_hint()};
    numbers.push_back(e);
    return Argument{Argument::Number{numbers.size() - 1, e.type()}};
  };
  NeedMaker maker(emit, survey, bounds);
  std::vector<ValueId> needs;
  for (const Need& need : proof.needs) needs.push_back(maker.make(need));
  Argument::Items program;
  for (const int64_t field : encode(bounds.program)) program.all.push_back({field});
  Argument::Items constants;
  std::ranges::transform(bounds.numbers, std::back_inserter(constants.all), number);

  const auto [count, length] = proof.batch;
  const Operator op{.name = "pliant::_live_rows",
                    .arguments = {number(count),
                                  number(length),
                                  number(proof.condition),
                                  tensors(needs),
                                  tensors(bounds.measured),
                                  {program},
                                  {constants}}};
  const Expr live = emit.declare("live_tokens", (count * length).hint());
  const Value list{DType::I64, {live}};
  const Value marks{DType::Bool, {count, length}};
  const std::vector<ValueId> made =
      emit.call({op, "it finds the tokens that are not padding"}, operands, numbers,
                {list, list, {DType::I64, {count, length}}, marks, marks});
  return {live, made[0], made[1], made[2], made[3], made[4]};
}

}  // namespace pliant::passes::padding
