#include "passes/padding/survey.h"

#include "ir/printer.h"

namespace pliant::passes::padding {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

bool calls(const Node& node, std::string_view name, size_t operands) {
  const auto* op = node.is<Library>() ? callee_of(node)->as<Operator>() : nullptr;
  return op != nullptr && op->name == name && node.operands.size() == operands;
}

bool is_move(const Node& node) {
  return node.is<Map>() && node.operands.size() == 1 &&
         info(node.as<Map>()->op).signature == Signature::Move;
}

}  // namespace

bool is_masked_attention(const Node& node) { return calls(node, "pliant::_attention", 4); }
bool is_masked_attention_backward(const Node& node) {
  return calls(node, "pliant::_attention_backward", 7);
}

std::string describe(const Node& node) {
  return name_of(node) + (node.where.empty() ? "" : " at " + node.where);
}

Survey::Survey(const JointGraph& joint)
    : joint(joint),
      graph(joint.graph),
      producers_(graph.producers()),
      matters_(graph.nodes.size()),
      is_gradient_(graph.values.size()),
      varying_(graph.values.size()) {
  const auto keep = [&](const std::vector<ValueId>& ids) {
    for (const ValueId id : ids) {
      if (id != kNoValue) matters_[position(id)] = true;
    }
  };
  keep(graph.outputs);
  for (const JointGraph::Subgraph& subgraph : joint.subgraphs) {
    keep(subgraph.keeps_saved ? subgraph.saved : subgraph.gradients);
    for (const ValueId id : subgraph.tangents) is_gradient_[id] = true;
  }
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    if (has_effect(graph.nodes[n])) matters_[n] = true;
    if (matters_[n]) keep(graph.nodes[n].operands);
  }
  for (const Node& node : graph.nodes) {
    const bool flows =
        std::ranges::any_of(node.operands, [&](ValueId x) { return is_gradient(x); });
    for (const ValueId id : node.results) {
      if (flows) is_gradient_[id] = true;
      varying_[id] = varying(node, id);
    }
  }
}

std::bitset<kMaxRank> Survey::varying(const Node& node, ValueId id) const {
  std::bitset<kMaxRank> dims;
  if (node.is<Fill>()) return dims;
  const auto through = [&](const IndexMap& map) {
    for (size_t d = 0; d < map.dims.size(); ++d) {
      for (size_t j = 0; j < map.rank; ++j)
        dims[j] = dims[j] || (varying_[node.operands[0]][d] && map.dims[d].strides[j] != 0);
    }
  };
  if (const auto* view = node.as<View>()) {
    through(view->map);
  } else if (node.is<Map>()) {
    for (const ValueId operand : node.operands) dims |= varying_[operand];
  } else if (const auto* gather = node.as<Gather>()) {
    through(gather->map);
    for (const ValueId index : std::span(node.operands).subspan(1)) dims |= varying_[index];
  } else {
    dims.set();
  }
  for (size_t d = 0; d < kMaxRank; ++d) {
    if (d >= graph[id].sizes.size() || graph[id].sizes[d] == 1) dims.reset(d);
  }
  return dims;
}

const Node* Survey::made_by(ValueId id, PointOp op) const {
  const Node& node = producer(id);
  return node.is<Map>() && node.as<Map>()->op == op ? &node : nullptr;
}

ValueId Survey::origin(ValueId id) const {
  for (;; id = producer(id).operands[0]) {
    const Node& node = producer(id);
    if (is_move(node) && is_float(graph[id].dtype) && is_float(graph[node.operands[0]].dtype))
      continue;
    const auto* view = node.as<View>();
    if (view == nullptr || view->map.dims.size() != view->map.rank) return id;
    const Sizes& from = graph[node.operands[0]].sizes;
    for (size_t d = 0; d < from.size(); ++d) {
      const bool stays = view->map.dims[d] == Affine::unit(from.size(), d);
      if (from[d] != 1 && !(stays && from[d] == graph[id].sizes[d])) return id;
    }
  }
}

ValueId Survey::root(ValueId id) const {
  while (producer(id).is<View, Reshape>() || is_move(producer(id))) id = producer(id).operands[0];
  return id;
}

std::optional<double> Survey::literal(ValueId id) const {
  const auto* fill = producer(root(id)).as<Fill>();
  if (fill == nullptr || !fill->value.is_constant()) return std::nullopt;
  const Expr value = fill->value;
  return value.type() == shape::Type::Float ? value.real_hint() : static_cast<double>(value.hint());
}

ValueId Survey::peak_behind(ValueId id) const {
  const Node* difference = made_by(origin(id), PointOp::Sub);
  if (difference == nullptr) return kNoValue;
  const ValueId peak = origin(difference->operands[1]);
  const auto* reduce = producer(peak).as<Reduce>();
  const bool fits = reduce != nullptr && reduce->op == PointOp::Max &&
                    producer(peak).operands[0] == difference->operands[0];
  return fits ? peak : kNoValue;
}

}  // namespace pliant::passes::padding
