// Writes the tape: for each autograd node, the op that made it. That is the innermost op, so a
// composite op is there as its parts.
#pragma once

#include <map>
#include <set>

#include "capture/calls/distribution.h"
#include "capture/record/sharded.h"
#include "runtime/autograd/tape.h"

namespace pliant::runtime {
struct TapedOp;
}

namespace pliant::capture {

using runtime::Edge;

/// Whether torch's own node for this call must run in each backward: its user has written it, or
/// it gives a sparse gradient.
bool needs_own_node(const OpCall& call);

/// Whether an op comes beneath autograd as one call of the same name, which gives its results.
bool has_one_kernel(const c10::OperatorHandle& op);

class Taping {
 public:
  explicit Taping(Distribution& distribution) : distribution_(distribution) {}

  /// Runs an op, and puts it on the tape if it makes a node itself.
  Stack record(const OpCall& call, const std::function<Stack()>& run);
  at::Tensor record(const at::Tensor& operand, runtime::Tape::Conversion step, bool in_backward,
                    const std::function<at::Tensor()>& run);

  [[nodiscard]] bool is_inside_op() const { return !calls_.empty(); }
  /// Calls `action` with the results of the op that is under way, once it has them.
  void when_op_returns(std::function<void(const Stack&)> action);

  /// That of the sharded tensor whose history an edge is, or null.
  [[nodiscard]] std::shared_ptr<const Sharding> sharding_at(const Edge& edge) const;

  /// Whether a node is a custom operator's. Refuses one that cannot be made again.
  [[nodiscard]] bool is_custom(const torch::autograd::Node& node) const;
  /// The values of the operands and the results of the op that made a node.
  [[nodiscard]] std::vector<ir::ValueId> values_of(const torch::autograd::Node& node) const;

  /// Notes a tensor, or the value of a memory, that a formula of the traced backward is given.
  void note_saved(const at::Tensor& traced);
  void note_saved(ir::ValueId value) { saved_.insert(value); }
  /// Those since the last call, among the first `count` values of the graph.
  [[nodiscard]] std::vector<ir::ValueId> take_saved(size_t count);

  [[nodiscard]] std::shared_ptr<const runtime::StageTape> tape_of(
      std::span<torch::autograd::Node* const> nodes, std::span<const Edge> grad_inputs,
      std::span<const Edge> exits);

 private:
  class Draft;
  /// An op that is under way.
  struct OpenCall {
    std::function<void(const Stack&)> on_return;
    /// Inner calls whose results the tape may have to answer with.
    std::vector<std::pair<c10::OperatorHandle, at::Tensor>> inner;
  };
  struct Maker {
    std::shared_ptr<const runtime::TapedOp> op;
    bool is_custom = false;
    std::string refusal;
    std::vector<std::shared_ptr<const Memory>> memories;  // of its tensors

    [[nodiscard]] std::shared_ptr<const runtime::TapedOp> as_saved() const;
  };
  /// A node's address may be used again once it is freed, but not with the same sequence number.
  using EdgeName = std::tuple<uint64_t, const torch::autograd::Node*, uint32_t>;

  int number_of(const Edge& edge);
  int history_of(const at::Tensor& traced);
  [[nodiscard]] const Maker* maker_of(const torch::autograd::Node& node) const;

  Distribution& distribution_;
  std::vector<OpenCall> calls_;
  std::map<EdgeName, int> histories_;
  std::unordered_map<int, std::shared_ptr<const Sharding>> shardings_;  // by history
  std::vector<uint64_t> nodes_;                                         // likewise
  std::unordered_map<uint64_t, Maker> makers_;  // by the sequence number of each node
  std::set<ir::ValueId> saved_;
};

}  // namespace pliant::capture
