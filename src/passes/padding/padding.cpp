#include "passes/padding/padding.h"

#include "passes/padding/pack.h"

namespace pliant::passes {
namespace {

using namespace ir;       // NOLINT(google-build-using-namespace)
using namespace padding;  // NOLINT(google-build-using-namespace)

// Choosing and moving the rows costs about as much as a product with a matrix of this size.
constexpr double kFewestWeights = 2048;
constexpr size_t kMostBatches = 4;

bool covers(const Batch& whole, const Batch& part) {
  return whole == Batch{broadcast(whole.count, part.count), broadcast(whole.length, part.length)};
}

/// Those of attention if there is any, and else the leading sizes of products.
std::vector<Batch> batches_of(const Graph& graph) {
  std::vector<Batch> attended;
  std::vector<Batch> multiplied;
  for (const Node& node : graph.nodes) {
    if (!node.is<Matmul>() && !is_masked_attention(node)) continue;
    const Value& left = graph[node.operands[0]];
    const bool has_matrix = graph[node.operands[1]].sizes.size() == 2;
    if (left.device != Device::Cpu || left.sizes.size() != (has_matrix ? 3 : 4)) continue;
    const Batch batch{graph.scope->simplify(left.sizes[0]),
                      graph.scope->simplify(left.sizes[has_matrix ? 1 : 2])};
    std::vector<Batch>& list = has_matrix ? multiplied : attended;
    if (batch.length == 1 || !is_known_on_entry(batch.count * batch.length)) continue;
    // A mask that may broadcast gives the later layers another name for the same sizes.
    const auto is_same = [&](const Batch& other) {
      return covers(batch, other) || covers(other, batch);
    };
    if (const auto same = std::ranges::find_if(list, is_same); same != list.end()) {
      if (covers(batch, *same)) *same = batch;
    } else if (list.size() < kMostBatches) {
      list.push_back(batch);
    }
  }
  return attended.empty() ? multiplied : attended;
}

void apply_facts(Graph& graph) {
  const auto simplify = [&](Expr& e) { e = graph.scope->simplify(e); };
  for (Node& node : graph.nodes) {
    for_each_expr(node.op, simplify);
    for (const ValueId id : node.results) std::ranges::for_each(graph.values[id].sizes, simplify);
  }
}

/// How many of the forward's products with a matrix are packed, or 0 if that would not pay.
int count_products(const Survey& survey, const Proof& proof) {
  const auto follows_data = [&](const Need& need) {
    return need.kind != Need::Kind::Picked || survey.producer(need.value).is<Gather>();
  };
  int count = 0;
  double weights = 0;
  for (const Node& node : std::span(survey.graph.nodes).first(survey.joint.forward_nodes)) {
    if (!node.is<Matmul>() || !proof.is_packed(node.results[0])) continue;
    ++count;
    weights += magnitude(product(survey.graph[node.operands[1]].sizes));
  }
  return weights >= kFewestWeights && std::ranges::any_of(proof.needs, follows_data) ? count : 0;
}

/// The whole values from which all that eager saves for a subgraph can be made again.
std::vector<ValueId> seeds_of(const Survey& survey, const JointGraph::Subgraph& subgraph,
                              const std::vector<bool>& is_partial) {
  std::vector<ValueId> pending = subgraph.saved;
  for (size_t n = subgraph.nodes.begin; n < subgraph.nodes.end; ++n)
    std::ranges::copy(survey.graph.nodes[n].results, std::back_inserter(pending));
  std::vector<bool> is_seen(is_partial.size());
  std::vector<ValueId> seeds;
  const auto in_forward = [&](ValueId id) {
    return survey.position(id) < survey.joint.forward_nodes;
  };
  while (!pending.empty()) {
    const ValueId id = pending.back();
    pending.pop_back();
    const Node& node = survey.producer(id);
    // The partition never computes these again.
    const bool is_kept = in_forward(id) && !is_partial[id] && node.is<Matmul, Reduce, Library>() &&
                         survey.joint.checkpoints.empty();
    if (is_seen[id] || is_kept) continue;
    is_seen[id] = true;
    const bool is_changed =
        is_partial[id] ||
        std::ranges::any_of(node.operands, [&](ValueId x) -> bool { return is_partial[x]; });
    for (const ValueId operand : node.operands) {
      pending.push_back(operand);
      if (is_changed && !is_partial[operand] && in_forward(operand)) seeds.push_back(operand);
    }
  }
  return seeds;
}

}  // namespace

bool may_have_padding(const Graph& graph) { return !batches_of(graph).empty(); }

DroppedPadding drop_padding(JointGraph joint, bool zero_padding) {
  DroppedPadding dropped;
  const std::vector<Batch> batches = batches_of(joint.graph);
  // A backward that finds its premises false starts again, and must not send anything twice.
  if (!joint.subgraphs.empty() && std::ranges::any_of(joint.graph.nodes, communicates))
    return {std::move(joint)};
  if (!batches.empty()) apply_facts(joint.graph);
  std::optional<JointGraph> packed;
  std::vector<bool> is_partial(joint.graph.values.size());
  for (const Batch& batch : batches) {
    const Survey survey(packed ? *packed : joint);
    const Proof proof = prove(survey, batch, zero_padding);
    const int products = count_products(survey, proof);
    const Bounds bounds = products > 0 ? bound(survey, proof) : Bounds();
    const std::string tokens =
        "the padded tokens of " + shape::to_string(Sizes{batch.count, batch.length});
    if (bounds.unbounded != kNoValue) {
      dropped.account += tokens + " are computed, since no bound is known for " +
                         describe(survey.producer(bounds.unbounded)) + "\n";
      continue;
    }
    if (products > 0) {
      dropped.account += tokens + " are left out of " + std::to_string(products) + " products" +
                         (proof.zeroes_results ? ", and are zeros in the results\n" : "\n");
    }
    if (!proof.obstacle.empty() && (products > 0 || proof.has_mask)) {
      dropped.account += (products > 0 ? "others compute them" : tokens + " are computed") +
                         ", since " + proof.obstacle + "\n";
    }
    if (products == 0) continue;
    for (size_t id = 0; id < is_partial.size(); ++id)
      is_partial[id] = is_partial[id] || proof.partial[id];
    packed = pack(survey, proof, bounds);
    dropped.counts.insert(dropped.counts.end(),
                          {packed->later_symbols.back(), batch.count * batch.length});
  }
  if (packed && !joint.subgraphs.empty()) {
    const Survey survey(joint);
    for (size_t i = 0; i < joint.subgraphs.size(); ++i) {
      if (!joint.subgraphs[i].keeps_saved)
        packed->subgraphs[i].seeds = seeds_of(survey, joint.subgraphs[i], is_partial);
    }
    joint.graph.nodes.resize(joint.forward_nodes);
    packed->eager_forward = std::make_shared<const Graph>(std::move(joint.graph));
  }
  dropped.joint = packed ? std::move(*packed) : std::move(joint);
  return dropped;
}

}  // namespace pliant::passes
