// The nodes that choose the live rows in each call.
#pragma once

#include "passes/padding/bounds.h"

namespace pliant::passes::padding {

/// Appends nodes to a graph.
struct Emitter {
  ir::Graph& graph;
  std::string where;

  ValueId add(ir::Op op, std::vector<ValueId> operands, ir::DType dtype, Sizes sizes,
              ir::Order order = {});
  ValueId number(double value, ir::DType dtype);
  /// The result has the sizes of the first operand.
  ValueId map(ir::PointOp op, std::vector<ValueId> operands);
  ValueId cast(ValueId id, ir::DType dtype);
  ValueId view(ValueId id, ir::IndexMap map, Sizes sizes);
  /// Dimension `d` of the value lies along `dims[d]` of these sizes, or is read at 0 if that is -1.
  ValueId spread(ValueId id, const std::vector<int>& dims, const Sizes& sizes);
  ValueId reduce(ir::PointOp op, ValueId id, std::vector<int> dims);
  /// Of bools, as an int32 that is 0 or 1.
  ValueId any(ValueId id, std::vector<int> dims);
  std::vector<ValueId> call(ir::Callee callee, std::vector<ValueId> operands,
                            std::vector<Expr> numbers, std::vector<ir::Value> results);
  /// A symbol that a node is about to bind.
  Expr declare(const std::string& name, int64_t hint);
};

/// The results of `pliant::_live_rows`.
struct Rows {
  Expr count;
  ValueId sequences, positions;  // [count]: where each live row is, in row-major order
  ValueId slots;                 // [sequences, length]: the place of each among those, and else 0
  ValueId is_live;
  ValueId is_needed;  // which does not depend on whether the premises hold
};

/// The early values that `choose_rows` reads.
std::vector<ValueId> inputs_of_rows(const Survey& survey, const Proof& proof, const Bounds& bounds);

Rows choose_rows(Emitter& emit, const Survey& survey, const Proof& proof, Bounds bounds);

}  // namespace pliant::passes::padding
