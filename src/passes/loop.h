// Builds one loop nest from the graph, inlining every value that is not realized.
#pragma once

#include "passes/realize.h"
#include "passes/schedule.h"

namespace pliant::passes {

/// A graph, with what fusion knows about it.
struct Analysis {
  explicit Analysis(const ir::Graph& graph)
      : graph(graph),
        producers(graph.producers()),
        places(place_all(graph)),
        realization(choose_realized(graph)) {}

  [[nodiscard]] const ir::Node& producer(ir::ValueId id) const {
    return graph.nodes[producers[id]];
  }

  const ir::Graph& graph;
  std::vector<int> producers;
  std::vector<ir::Placement> places;
  Realization realization;
};

/// A cursor, with the coordinates that it visits in its buffer where those are known.
struct Access {
  Cursor cursor;
  std::optional<ir::IndexMap> coordinates;
  bool writes = false;
  bool is_indexed = false;  // a gather adds indices to its address
};

/// Values that are added to an address, each with its stride.
using Indices = std::vector<std::pair<ir::ValueId, ir::Expr>>;

/// The indices of a Gather or a Scatter, which are its last operands, into memory with this layout.
Indices indices_of(const ir::Node& node, const std::vector<int>& dims, const ir::Affine& layout);

/// Computing a value at each point of a domain, and putting it somewhere.
struct Assignment {
  ir::Sizes domain;
  ir::Order order;  // of the loops
  ir::ValueId source;
  bool defines = false;  // `source` is the buffer itself, so it must be computed and not loaded
  ir::ValueId buffer;
  std::optional<ir::IndexMap> coordinates;  // from the domain into the buffer
  ir::Affine address;                       // likewise
  std::optional<ir::PointOp> combine;       // for a reduction
  Indices indices;                          // for a scatter
};

class Loop {
 public:
  Loop(const Analysis& analysis, const Assignment& assignment);

  /// Whether `other`, which comes next, can run element by element in this loop.
  [[nodiscard]] bool can_absorb(const Loop& other) const;
  void absorb(const Loop& other) { assign(other.first_); }

  [[nodiscard]] const ir::Sizes& extents() const { return extents_; }
  [[nodiscard]] const std::vector<Access>& accesses() const { return accesses_; }
  /// How many of the outer loops are not reduced over.
  [[nodiscard]] size_t parallel_depth() const { return parallel_depth_; }

  /// For each loop, whether it is reduced over. Nothing if there is no reduction.
  [[nodiscard]] const std::optional<std::vector<bool>>& reduced() const { return reduced_; }
  [[nodiscard]] ir::Device device() const { return analysis_->graph[first_.buffer].device; }

  /// The loop nest, without the stores to buffers that `is_needed` rejects, nor what only they
  /// used.
  [[nodiscard]] LoopNest finish(const std::function<bool(ir::ValueId)>& is_needed,
                                const std::function<ir::Affine(const Access&)>& address) const;

 private:
  using Code = kernel::Instruction::Code;

  void assign(const Assignment& assignment);
  int read(ir::ValueId id, ir::IndexMap map);
  int compute(ir::ValueId id, const ir::IndexMap& map);
  int operand(ir::ValueId id, const ir::IndexMap& map);
  int gather(const ir::Node& node, const ir::IndexMap& map);
  /// The instruction that adds up the indices, or none.
  std::vector<int> offset(const Indices& indices, const ir::IndexMap& map);
  int scalar(ir::Expr value, ir::DType dtype);
  int apply(ir::PointOp op, ir::DType dtype, std::vector<int> operands);
  int cursor(kernel::Instruction instruction, Access access);

  const Analysis* analysis_;
  Assignment first_;
  ir::Sizes extents_;
  size_t parallel_depth_ = 0;
  std::optional<std::vector<bool>> reduced_;
  kernel::Body body_;
  std::vector<Access> accesses_;
  std::vector<ir::Expr> scalars_;
  std::unordered_map<ir::ValueId, std::vector<std::pair<ir::IndexMap, int>>> computed_;
};

}  // namespace pliant::passes
