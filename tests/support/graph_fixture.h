#pragma once

#include <gmock/gmock.h>

#include "ir/printer.h"
#include "ir/verifier.h"

namespace pliant::ir {

/// A graph with one float32 input `x` of `rows` by `width`.
class GraphTest : public testing::Test {
 protected:
  Expr size(const std::string& name, int64_t hint) {
    const shape::InputField origin{0, shape::Field::Size,
                                   static_cast<int>(graph.scope->symbols().size())};
    return graph.scope->declare(origin, name, shape::Type::Int, hint, {.low = 0});
  }

  ValueId map(PointOp op, const std::vector<ValueId>& operands) {
    return graph.add(Map{op}, operands, DType::F32, graph[operands[0]].sizes);
  }

  ValueId view(ValueId source, const IndexMap& index, const Sizes& sizes) {
    return graph.add(View{index}, {source}, DType::F32, sizes);
  }
  ValueId transpose(ValueId source) {
    return view(source, IndexMap::following(2, {1, 0}),
                {graph[source].sizes[1], graph[source].sizes[0]});
  }

  /// The maximum along `dim`, broadcast back.
  ValueId largest(ValueId source, int dim) {
    const Sizes sizes = graph[source].sizes;
    Sizes kept = sizes;
    kept[dim] = 1;
    return view(graph.add(Reduce{PointOp::Max, {dim}}, {source}, DType::F32, kept),
                broadcast_map(kept, sizes), sizes);
  }

  Graph graph;
  Expr rows = size("rows", 3);
  Expr width = size("width", 5);
  ValueId x = graph.add(Input{0}, {}, DType::F32, {rows, width});
};

}  // namespace pliant::ir
