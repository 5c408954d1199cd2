#include "passes/padding/proof.h"

namespace pliant::passes::padding {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

/// Why some dead rows are zero. It counts only once something relies on it.
struct Reason {
  std::vector<int> parents;
  std::optional<Premise> premise;
  std::optional<Need> need;
  std::optional<std::pair<ValueId, Tokens>> silent;
  bool is_relied_on = false;
};
using ReasonId = int;
constexpr ReasonId kNoReason = -1;
constexpr ReasonId kEvident = 0;
using Reasons = std::array<ReasonId, 2>;  // by position

/// Which values can be made before the node at `start`.
std::vector<bool> early_values(const Survey& survey, size_t start) {
  const Graph& graph = survey.graph;
  std::vector<bool> is_early(graph.values.size());
  for (size_t n = 0; n < survey.joint.forward_nodes; ++n) {
    Node node = graph.nodes[n];
    bool moves = n != start && !communicates(node) && !draws_random_numbers(node) &&
                 std::ranges::all_of(node.operands, [&](ValueId x) -> bool { return is_early[x]; });
    // A size that depends on data may not be bound by then.
    const auto see = [&](Expr e) { moves = moves && is_known_on_entry(e); };
    for_each_expr(node.op, see);
    for (const ValueId id : node.results) {
      std::ranges::for_each(graph[id].sizes, see);
      std::ranges::for_each(graph[id].declared, see);
      std::ranges::for_each(graph[id].packing.gaps, see);
    }
    for (const ValueId id : node.results) is_early[id] = n < start || node.is<Input>() || moves;
  }
  return is_early;
}

/// One pass over the graph, in which the `whole` products are not partial by themselves.
class Sweep {
 public:
  Sweep(const Survey& survey, const Batch& batch, bool zero_padding, std::vector<bool>& whole)
      : survey_(survey),
        graph_(survey.graph),
        whole_(whole),
        proof_{.batch = batch},
        zeros_(graph_.values.size(), {kNoReason, kNoReason}),
        is_read_whole_(graph_.values.size()) {
    proof_.partial.resize(graph_.values.size());
    for (at_ = 0; at_ < graph_.nodes.size(); ++at_) {
      if (survey.matters(at_)) visit(graph_.nodes[at_]);
    }
    leave(zero_padding);
  }

  [[nodiscard]] bool has_failed() const { return has_failed_; }

  Proof finish() && {
    for (size_t id = 0; id < zeros_.size(); ++id) {
      for (size_t p = 0; p < zeros_[id].size(); ++p) {
        if (zeros_[id][p] != kNoReason)
          proof_.partial[id]->is_zero[p] = reasons_[zeros_[id][p]].is_relied_on;
      }
    }
    return std::move(proof_);
  }

 private:
  [[nodiscard]] bool in_forward() const { return at_ < survey_.joint.forward_nodes; }
  [[nodiscard]] bool is_partial(ValueId id) const { return proof_.partial[id].has_value(); }
  [[nodiscard]] bool is_early(ValueId id) const { return proof_.is_early[id] && !is_partial(id); }
  [[nodiscard]] const Tokens& tokens_of(ValueId id) const { return proof_.partial[id]->tokens; }
  [[nodiscard]] const Sizes& sizes_of(ValueId id) const { return graph_[id].sizes; }
  [[nodiscard]] bool reads_packed(const Node& node) const {
    return std::ranges::any_of(node.operands, [&](ValueId id) { return proof_.is_packed(id); });
  }

  // Reasons.

  ReasonId add(Reason reason) {
    if (std::ranges::count(reason.parents, kNoReason) > 0) return kNoReason;
    reasons_.push_back(std::move(reason));
    return static_cast<ReasonId>(reasons_.size() - 1);
  }

  ReasonId times(ReasonId zero, ValueId factor, Premise::Kind kind = Premise::Kind::Finite) {
    return add({{zero}, Premise{kind, factor}});
  }

  bool rely_on(ReasonId first) {
    if (first == kNoReason) return false;
    for (std::vector<ReasonId> pending = {first}; !pending.empty();) {
      Reason& reason = reasons_[pending.back()];
      pending.pop_back();
      if (std::exchange(reason.is_relied_on, true)) continue;
      pending.insert(pending.end(), reason.parents.begin(), reason.parents.end());
      if (reason.premise) proof_.premises.push_back(*reason.premise);
      if (reason.need) proof_.needs.push_back(*reason.need);
      if (reason.silent) proof_.silent.push_back(*reason.silent);
    }
    return true;
  }

  bool rely_on_all(ValueId id) {
    const std::span reasons = std::span(zeros_[id]).first(tokens_of(id).positions.size());
    return std::ranges::count(reasons, kNoReason) == 0 &&
           std::ranges::all_of(reasons, [&](ReasonId reason) { return rely_on(reason); });
  }

  /// Whether it can tell padding: it differs between sequences and between positions.
  [[nodiscard]] bool follows_tokens(ValueId id, const Tokens& tokens) const {
    return std::ranges::all_of(tokens.axes(), [&](const Axis& axis) {
      return axis.extent == 1 || survey_.varies(id, axis.dim);
    });
  }

  /// Whether it is known in time, and has one number for each token.
  [[nodiscard]] bool marks_tokens(ValueId id, const Tokens& tokens) const {
    if (!is_early(id) || tokens.positions.size() != 1 || !follows_tokens(id, tokens)) return false;
    const Split split(tokens, sizes_of(id));
    for (size_t d = 0; d < split.rest.size(); ++d) {
      if (split.sizes[split.rest[d]] != 1 && survey_.varies(id, static_cast<int>(d))) return false;
    }
    return true;
  }

  /// For a whole value, rows can be made live where it is not zero, or a backward can check it.
  ReasonId zero_of(ValueId id, const Tokens& tokens, size_t position) {
    if (is_partial(id)) {
      const int own = tokens_of(id).find(tokens.positions[position]);
      return own >= 0 ? zeros_[id][own] : kNoReason;
    }
    if (survey_.literal(id) == 0.0) return kEvident;
    if (marks_tokens(id, tokens)) return add({.need = Need{Need::Kind::Nonzero, id, tokens}});
    if (!survey_.is_gradient(id) || tokens.positions.size() != 1 ||
        !survey_.varies(id, tokens.positions[0].dim))
      return kNoReason;
    return checked_.try_emplace(id, add({.silent = std::pair(id, tokens)})).first->second;
  }

  ReasonId all_zero(std::span<const ValueId> ids, const Tokens& tokens, size_t position) {
    Reason reason;
    for (const ValueId id : ids) reason.parents.push_back(zero_of(id, tokens, position));
    return add(std::move(reason));
  }

  /// Of the product of two factors, each with its own zeros. That of a partial one costs least.
  ReasonId either_zero(ValueId a, ReasonId of_a, ValueId b, ReasonId of_b) {
    if (of_a != kNoReason && of_b != kNoReason && is_partial(a) && is_partial(b))
      return add({{of_a, of_b}});
    const bool takes_b = of_a == kNoReason || (of_b != kNoReason && is_partial(b));
    return takes_b ? times(of_b, a) : times(of_a, b);
  }

  // Nodes. A rule returns false if the node needs all rows.

  void visit(const Node& node) {
    const bool reads_partial =
        std::ranges::any_of(node.operands, [&](ValueId id) { return is_partial(id); });
    // As `as_strided` does, it may reach rows that its operand, a view, has not picked.
    if (std::ranges::any_of(node.results, [&](ValueId id) { return graph_[id].is_alias; })) {
      for (const ValueId id : node.operands) {
        if (is_partial(survey_.root(id)))
          read_whole(survey_.root(id), "they are shown by " + describe(node));
      }
    }
    if (is_custom_operator(node) && !proof_.is_early.empty() && in_forward()) {
      // It may change a weight after that has been measured.
      const std::string why = describe(node) + " is a custom operator";
      for (ValueId id = 0; id < std::ssize(proof_.partial); ++id) {
        if (is_partial(id)) read_whole(id, why);
      }
    }
    if (!reads_partial) return begin(node);
    const bool fits = std::ranges::all_of(node.results, [&](ValueId id) {
      return sizes_of(id).size() + 3 < kMaxRank && !is_opaque(graph_[id].dtype);
    });
    const Overloaded rule{[&](const Map& op) { return map(node, op.op); },
                          [&](const Reduce& op) { return reduce(node, op); },
                          [&](const View& op) { return view(node, op.map) || pick(node); },
                          [&](const Gather& op) { return gather(node, op) || pick(node); },
                          [&](const Reshape&) { return reshape(node); },
                          [&](const Concat& op) { return concat(node, op.dim); },
                          [&](const Write&) { return write(node); },
                          [&](const Matmul&) { return matmul(node); },
                          [&](const Library&) { return attention(node); },
                          [](const auto&) { return false; }};
    if (fits && std::visit(rule, node.op)) return;
    for (const ValueId id : node.operands) {
      if (!is_partial(id) || (survey_.is_gradient(id) && rely_on_all(id))) continue;
      read_whole(id, "they are read by " + describe(node));
    }
  }

  template <class ZeroAt>
  bool make(ValueId id, const Tokens& tokens, bool is_packed, const ZeroAt& zero_at) {
    if (tokens.positions.empty()) return true;
    proof_.partial[id] = {tokens, is_packed && tokens.are_rows_of(proof_.batch)};
    for (size_t p = 0; p < tokens.positions.size(); ++p) zeros_[id][p] = zero_at(p);
    return true;
  }

  bool move(const Node& node, const Tokens& tokens, bool is_packed) {
    return make(node.results[0], tokens, is_packed,
                [&](size_t p) { return zeros_[node.operands[0]][p]; });
  }

  void begin(const Node& node) {
    if (!node.is<Matmul>() || whole_[node.results[0]]) return;
    const ValueId left = node.operands[0];
    const ValueId weight = node.operands[1];
    if (sizes_of(weight).size() != 2 || sizes_of(left).size() + 3 >= kMaxRank) return;
    const Sizes& unmerged = sizes_of(survey_.root(left));
    const bool is_position_first = unmerged.size() > 2 && unmerged[0] != proof_.batch.count &&
                                   unmerged[0] == proof_.batch.length;
    const auto tokens = leading_tokens(sizes_of(left), proof_.batch, !is_position_first);
    if (!tokens) return;
    if (!in_forward() && !(survey_.is_gradient(left) && weights_.contains(survey_.root(weight))))
      return;
    if (proof_.is_early.empty()) {
      proof_.start = at_;
      proof_.is_early = early_values(survey_, at_);
    }
    weights_.insert(survey_.root(weight));
    make(node.results[0], *tokens, true, [&](size_t) {
      return in_forward() ? kNoReason : times(zero_of(left, *tokens, 0), weight);
    });
  }

  /// Adds the tokens of one more operand.
  static bool merge(std::optional<Tokens>& all, const Tokens& more) {
    if (!all) all = more;
    for (const Axis& position : more.positions) {
      if (all->find(position) >= 0) continue;
      if (all->use(position.dim) || all->positions.size() == 2) return false;
      all->positions.push_back(position);
    }
    return all->sequence.lies_at(more.sequence);
  }

  [[nodiscard]] std::optional<Tokens> common(std::span<const ValueId> ids) const {
    std::optional<Tokens> all;
    for (const ValueId id : ids) {
      if (is_partial(id) && !merge(all, tokens_of(id))) return std::nullopt;
    }
    return all;
  }

  bool map(const Node& node, PointOp op) {
    const std::optional<Tokens> tokens = common(node.operands);
    if (!tokens) return false;
    const std::span in = node.operands;
    if (op == PointOp::Select && in_forward() && marks_tokens(in[0], *tokens)) {
      for (const size_t other : {1, 2}) {
        if (!sizes_of(survey_.root(in[other])).empty()) continue;
        proof_.needs.push_back(
            {other == 2 ? Need::Kind::Nonzero : Need::Kind::Zero, in[0], *tokens});
        return true;
      }
    }
    return make(node.results[0], *tokens, reads_packed(node), [&](size_t p) {
      const auto zero = [&](size_t i) { return zero_of(in[i], *tokens, p); };
      switch (op) {
        case PointOp::Copy:
        case PointOp::Cast:
        case PointOp::Neg:
        case PointOp::Add:
        case PointOp::Sub: return all_zero(in, *tokens, p);
        case PointOp::Select: return all_zero(in.subspan(1), *tokens, p);
        case PointOp::Mul: return either_zero(in[0], zero(0), in[1], zero(1));
        case PointOp::Div: return times(zero(0), in[1], Premise::Kind::Divisor);
        case PointOp::Exp: return is_hidden(in[0], tokens->positions[p]) ? kEvident : kNoReason;
        default: return kNoReason;
      }
    });
  }

  [[nodiscard]] bool is_hidden(ValueId shifted, const Axis& position) const {
    const ValueId peak = survey_.peak_behind(shifted);
    return proof_.peaks.contains(peak) &&
           survey_.producer(peak).as<Reduce>()->dims[0] == position.dim;
  }

  /// The maximum of a softmax over keys, where a mask has put the dead ones far below it.
  bool hide(const Node& node, const Tokens& keys) {
    const ValueId masked = survey_.origin(node.operands[0]);
    const Node* sum = survey_.made_by(masked, PointOp::Add);
    const Node* choice = survey_.made_by(masked, PointOp::Select);
    if ((sum == nullptr && choice == nullptr) || sizes_of(masked) != sizes_of(node.operands[0]))
      return false;
    const std::span in = std::span(survey_.producer(masked).operands).last(2);
    const int hiding = is_partial(in[0]) ? 1 : 0;
    const ValueId mask = sum != nullptr ? in[hiding] : choice->operands[0];
    if (!is_early(mask) || !is_early(in[hiding]) || !follows_tokens(mask, keys)) return false;
    proof_.needs.push_back({Need::Kind::Keys, sum != nullptr ? mask : masked, keys,
                            sum != nullptr ? 0 : hiding + 1, true});
    proof_.premises.push_back({Premise::Kind::Score, in[1 - hiding]});
    proof_.peaks.insert(node.results[0]);
    return proof_.has_mask = true;
  }

  bool reduce(const Node& node, const Reduce& op) {
    const ValueId id = node.operands[0];
    const Tokens& tokens = tokens_of(id);
    const auto is_reduced = [&](const Axis& x) { return std::ranges::count(op.dims, x.dim) > 0; };
    if (is_reduced(tokens.sequence)) {
      if (op.op != PointOp::Add || !rely_on_all(id)) return false;
      if (proof_.is_packed(id) && is_reduced(tokens.positions[0]))
        proof_.totals.emplace(node.results[0], tokens);
      return true;
    }
    Tokens left{tokens.sequence};
    Reasons zeros{};
    for (size_t p = 0; p < tokens.positions.size(); ++p) {
      if (!is_reduced(tokens.positions[p])) {
        zeros[left.positions.size()] = op.op == PointOp::Add ? zeros_[id][p] : kNoReason;
        left.positions.push_back(tokens.positions[p]);
      } else if (op.op == PointOp::Add
                     ? !rely_on(zeros_[id][p])
                     : op.op != PointOp::Max || op.dims.size() > 1 || !hide(node, tokens.only(p))) {
        return false;
      }
    }
    return make(node.results[0], left, proof_.is_packed(id), [&](size_t p) { return zeros[p]; });
  }

  [[nodiscard]] std::optional<Viewed> viewed(const Node& node, const IndexMap& map) const {
    const ValueId id = node.operands[0];
    const auto found = through_view(tokens_of(id), sizes_of(id), map, sizes_of(node.results[0]));
    return found && is_known_on_entry(found->condition) ? found : std::nullopt;
  }

  bool view(const Node& node, const IndexMap& map) {
    const std::optional<Viewed> found = viewed(node, map);
    if (!found) return false;
    proof_.condition = proof_.condition && found->condition;
    return move(node, found->tokens,
                proof_.is_packed(node.operands[0]) && found->condition.is_true());
  }

  bool gather(const Node& node, const Gather& op) {
    const ValueId id = node.operands[0];
    if (!is_partial(id) ||
        std::ranges::any_of(op.dims, [&](int d) { return tokens_of(id).use(d); }))
      return false;
    const std::optional<Viewed> found = viewed(node, op.map);
    const auto agrees = [&](ValueId x) { return !is_partial(x) || tokens_of(x) == found->tokens; };
    return found && std::ranges::all_of(std::span(node.operands).subspan(1), agrees) &&
           view(node, op.map);
  }

  /// A view of a few positions, or a gather by position.
  bool pick(const Node& node) {
    constexpr double kFew = 8;
    const ValueId id = node.operands[0];
    if (!is_partial(id) || survey_.is_gradient(id) || tokens_of(id).positions.size() != 1)
      return false;
    const Tokens& tokens = tokens_of(id);
    const int along = tokens.positions[0].dim;
    const auto* op = node.as<Gather>();
    Op copy = node.op;
    bool fits = along != tokens.sequence.dim && tokens.sequence.step == 1 &&
                tokens.positions[0].step == 1 &&
                (op == nullptr || std::ranges::count(op->dims, along) > 0);
    for_each_expr(copy, [&](Expr e) { fits = fits && is_known_on_entry(e); });
    const IndexMap& map = op != nullptr ? op->map : node.as<View>()->map;
    for (size_t j = 0; j < map.rank; ++j) {
      const Expr size = sizes_of(node.results[0])[j];
      const bool is_short = graph_.scope->range(size).high <= kFew;
      fits = fits && is_known_on_entry(size) && (map.dims[along].strides[j] == 0 || is_short);
    }
    const auto is_known = [&](ValueId x) { return is_early(x); };
    if (!fits || !std::ranges::all_of(std::span(node.operands).subspan(1), is_known)) return false;
    proof_.needs.push_back({Need::Kind::Picked, node.results[0], tokens});
    return true;
  }

  bool reshape(const Node& node) {
    const ValueId id = node.operands[0];
    const auto tokens = through_reshape(tokens_of(id), sizes_of(id), sizes_of(node.results[0]));
    return tokens && move(node, *tokens, proof_.is_packed(id));
  }

  bool concat(const Node& node, int dim) {
    const std::optional<Tokens> tokens = common(node.operands);
    return tokens && !tokens->use(dim) &&
           make(node.results[0], *tokens, reads_packed(node),
                [&](size_t p) { return all_zero(node.operands, *tokens, p); });
  }

  /// To some features of every token.
  bool write(const Node& node) {
    const ValueId base = node.operands[0];
    const ValueId value = node.operands[2];
    const Node& target = survey_.producer(node.operands[1]);
    if (!target.is<View>() || target.operands[0] != base) return false;
    const IndexMap& map = target.as<View>()->map;
    if (!is_partial(base) && !is_partial(value)) return false;
    Tokens tokens = tokens_of(is_partial(base) ? base : value);
    if (tokens.positions.size() != 1) return false;
    for (Axis* axis : {&tokens.sequence, tokens.positions.data()}) {
      if (is_partial(base)) break;
      const auto source = std::ranges::find(map.dims, Affine::unit(map.rank, axis->dim));
      if (source == map.dims.end()) return false;
      const int dim = static_cast<int>(source - map.dims.begin());
      if (sizes_of(base)[dim] != sizes_of(value)[std::exchange(axis->dim, dim)]) return false;
    }
    const auto inner = through_view(tokens, sizes_of(base), map, sizes_of(target.results[0]));
    if (!inner || !inner->condition.is_true() ||
        (is_partial(value) && tokens_of(value) != inner->tokens))
      return false;
    return make(node.results[0], tokens, reads_packed(node), [&](size_t) {
      return add({{zero_of(base, tokens, 0), zero_of(value, inner->tokens, 0)}});
    });
  }

  /// The dimension of a product that one of an operand's becomes, or -1 if it is summed over.
  [[nodiscard]] int destination(const Node& node, size_t operand, int dim) const {
    const auto rank = static_cast<int>(sizes_of(node.operands[operand]).size());
    if (dim == rank - 1 - static_cast<int>(operand)) return -1;
    return operand == 1 && dim == rank - 1 ? static_cast<int>(sizes_of(node.results[0]).size()) - 1
                                           : dim;
  }

  /// Relies on the dead terms of a product's sums being zero, along a position of one operand.
  bool sum_over(const Node& node, size_t operand, size_t position) {
    const ValueId own = node.operands[operand];
    const ValueId other = node.operands[1 - operand];
    Tokens theirs = tokens_of(own).only(position);
    const int depth = static_cast<int>(sizes_of(other).size() - 2 + operand);
    const bool is_merged = theirs.sequence.dim == theirs.positions[0].dim;
    theirs.positions[0].dim = depth;
    if (is_merged) theirs.sequence.dim = depth;
    const bool is_shared = is_merged || theirs.sequence.dim + 2 < std::ssize(sizes_of(other));
    if (is_partial(other) && !(is_shared && tokens_of(other).sequence.lies_at(theirs.sequence)))
      return false;
    return rely_on(either_zero(own, zeros_[own][position], other,
                               is_shared ? zero_of(other, theirs, 0) : kNoReason));
  }

  bool matmul(const Node& node) {
    std::optional<Tokens> tokens;
    std::vector<std::pair<Axis, ReasonId>> zeros;
    std::optional<Tokens> total;
    for (size_t i = 0; i < 2; ++i) {
      const ValueId id = node.operands[i];
      if (!is_partial(id)) continue;
      const Tokens& own = tokens_of(id);
      Tokens moved{own.sequence};
      moved.sequence.dim = destination(node, i, own.sequence.dim);
      for (size_t p = 0; p < own.positions.size(); ++p) {
        Axis position = own.positions[p];
        position.dim = destination(node, i, position.dim);
        if (position.dim < 0 ? !sum_over(node, i, p) : moved.sequence.dim < 0) return false;
        if (position.dim < 0) continue;
        moved.positions.push_back(position);
        zeros.emplace_back(position, times(zeros_[id][p], node.operands[1 - i]));
      }
      if (!merge(tokens, moved)) return false;
      if (moved.sequence.dim < 0 && proof_.is_packed(id)) total = own;
    }
    const ValueId weight = node.operands[1];
    const bool has_matrix = sizes_of(weight).size() == 2;
    if (total && has_matrix && (total->sequence.step == 1 || total->positions[0].step == 1))
      proof_.totals.emplace(node.results[0], *total);
    const bool is_packed = has_matrix && !is_partial(weight);
    if (is_packed && in_forward()) weights_.insert(survey_.root(weight));
    return make(node.results[0], *tokens, is_packed, [&](size_t p) {
      const auto is_there = [&](const auto& x) { return x.first.lies_at(tokens->positions[p]); };
      return std::ranges::find_if(zeros, is_there)->second;
    });
  }

  bool attention(const Node& node) {
    const bool is_backward = is_masked_attention_backward(node);
    if (!is_backward && !is_masked_attention(node)) return false;
    const std::span in = std::span(node.operands).subspan(is_backward ? 1 : 0);
    const auto heads = [&](ValueId id) {
      return Tokens{{0, sizes_of(id)[0]}, {{2, sizes_of(id)[2]}}};
    };
    const auto fits = [&](ValueId id) { return !is_partial(id) || tokens_of(id) == heads(id); };
    const ValueId mask = in[kMask];
    if (is_partial(mask) || !std::ranges::all_of(node.operands, fits)) return false;
    const bool drops_queries = is_partial(in[kQuery]);
    const bool drops_keys = is_partial(in[kKey]) || is_partial(in[kValue]);
    const Tokens queries = heads(in[kQuery]);
    const Tokens keys = heads(in[kKey]);
    const bool is_packed = drops_queries && drops_keys && queries == keys;
    if (is_backward) {
      const ValueId gradient = node.operands[0];
      if (drops_queries ? !rely_on(zero_of(gradient, queries, 0)) : is_partial(gradient))
        return false;
      proof_.premises.push_back({Premise::Kind::Finite, gradient});
      for (const size_t i : {kQuery, kKey, kValue}) {
        if (i == kQuery ? drops_queries : drops_keys)
          make(node.results[i], heads(in[i]), is_packed, [](size_t) { return kEvident; });
      }
      return true;
    }
    if (drops_keys) {
      if (sizes_of(mask).size() != 4 || !is_early(mask)) return false;
      const Tokens columns{{0, sizes_of(mask)[0]}, {{3, sizes_of(mask)[3]}}};
      if (!follows_tokens(mask, {keys.sequence, {{3, keys.positions[0].extent}}})) return false;
      proof_.needs.push_back({Need::Kind::Keys, mask, columns});
      proof_.has_mask = true;
    }
    proof_.premises.push_back({Premise::Kind::Attention, node.results[0]});
    for (const ValueId id : node.results) {
      if (drops_queries) make(id, queries, is_packed, [](size_t) { return kNoReason; });
    }
    return true;
  }

  // What leaves the graph.

  void leave(bool zero_padding) {
    for (const JointGraph::Subgraph& subgraph : survey_.joint.subgraphs) {
      for (const ValueId id : subgraph.keeps_saved ? subgraph.saved : subgraph.gradients) {
        if (id != kNoValue && is_partial(id) && (subgraph.keeps_saved || !rely_on_all(id)))
          read_whole(id, subgraph.keeps_saved ? "torch's own backward saves them"
                                              : "a gradient depends on them");
      }
    }
    at_ = 0;
    for (const ValueId id : graph_.outputs) {
      if (!is_partial(id)) continue;
      proof_.zeroes_results = zero_padding && proof_.has_mask;
      if (!proof_.zeroes_results)
        read_whole(id, "a result shows them. With zero_padding=True it would have zeros there");
    }
  }

  /// All that is partial behind this value must be whole in the next sweep.
  void read_whole(ValueId first, std::string why) {
    has_failed_ = true;
    if (in_forward() || proof_.obstacle.empty()) proof_.obstacle = std::move(why);
    for (std::vector<ValueId> pending = {first}; !pending.empty();) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (!is_partial(id) || is_read_whole_[id]) continue;
      is_read_whole_[id] = whole_[id] = true;
      std::ranges::copy(survey_.producer(id).operands, std::back_inserter(pending));
    }
  }

  const Survey& survey_;
  const Graph& graph_;
  std::vector<bool>& whole_;
  Proof proof_;
  size_t at_ = 0;
  std::vector<Reason> reasons_ = {{.is_relied_on = true}};
  std::vector<Reasons> zeros_;                     // by value
  std::unordered_map<ValueId, ReasonId> checked_;  // gradients
  std::unordered_set<ValueId> weights_;            // of the forward's packed products
  std::vector<bool> is_read_whole_;
  bool has_failed_ = false;
};

}  // namespace

Proof prove(const Survey& survey, const Batch& batch, bool zero_padding) {
  // A sweep goes on after a failure, and so finds nearly all of them at once.
  constexpr int kMostSweeps = 4;
  std::vector<bool> whole(survey.graph.values.size());
  Proof last{.batch = batch};
  for (int i = 0; i < kMostSweeps; ++i) {
    Sweep sweep(survey, batch, zero_padding, whole);
    const bool has_failed = sweep.has_failed();
    Proof proof = std::move(sweep).finish();
    if (i == 0) last = {.batch = batch, .obstacle = proof.obstacle, .has_mask = proof.has_mask};
    if (has_failed) continue;
    proof.obstacle = std::move(last.obstacle);
    proof.has_mask = last.has_mask;
    return proof;
  }
  last.partial.resize(whole.size());
  return last;
}

}  // namespace pliant::passes::padding
