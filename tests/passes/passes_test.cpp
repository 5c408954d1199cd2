#include "passes/fuse.h"
#include "passes/legalize.h"
#include "passes/min_cut.h"
#include "passes/narrow.h"
#include "passes/partition.h"
#include "passes/simplify.h"
#include "support/graph_fixture.h"

namespace pliant::passes {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Passes : public GraphTest {
 protected:
  Schedule schedule(const std::vector<ValueId>& outputs) {
    graph.outputs = outputs;
    graph = insert_copies(simplify(graph));
    verify(graph);
    return fuse(graph);
  }

  std::string listing(const std::vector<ValueId>& outputs) {
    return to_string(schedule(outputs), graph);
  }
};

TEST_F(Passes, SimplifyMergesViewsAndEqualNodesAndDropsDeadOnes) {
  map(PointOp::Cos, {x});
  graph.outputs = {
      map(PointOp::Add, {map(PointOp::Sin, {transpose(transpose(x))}), map(PointOp::Sin, {x})})};
  EXPECT_EQ(to_string(simplify(graph)),
            "%0: f32[rows, width] = input(0)\n"
            "%1: f32[rows, width] = sin(%0)\n"
            "%2: f32[rows, width] = add(%1, %1)\n"
            "return %2\n");
}

TEST_F(Passes, CanonicalTextIgnoresLayout) {
  graph.outputs = {map(PointOp::Sin, {x})};
  const std::string direct = canonical_text(graph);
  graph.outputs = {
      map(PointOp::Sin, {graph.add(Map{PointOp::Copy}, {x}, DType::F32, {rows, width}, {1, 0})})};
  EXPECT_EQ(canonical_text(graph), direct);
}

TEST_F(Passes, OutputsGetMemoryOfTheirOwn) {
  graph.outputs = {x, map(PointOp::Sin, {x}), map(PointOp::Sin, {x})};
  EXPECT_THAT(to_string(insert_copies(simplify(graph))),
              HasSubstr("copy(%0)\n%3: f32[rows, width] = copy(%1)\nreturn %2, %1, %3"));
}

TEST_F(Passes, AChainAndItsSiblingShareOneLoop) {
  const ValueId y = map(PointOp::Exp, {map(PointOp::Neg, {x})});
  EXPECT_EQ(listing({y, map(PointOp::Mul, {y, x})}),
            "kernel\n  for [rows, width]: %2, %3 = neg exp mul\n");
}

TEST_F(Passes, ARowReductionAndItsReaderShareAKernelAndKeepTheRestInScratch) {
  const ValueId y = map(PointOp::Exp, {x});
  const ValueId peak = largest(y, 1);
  const ValueId weight =
      graph.add(Input{1}, {}, DType::F32, {rows, width});  // met late, as weights are
  const Schedule steps = schedule({map(PointOp::Mul, {map(PointOp::Sub, {y, peak}), weight})});
  ASSERT_EQ(steps.size(), 1);
  const auto& kernel = std::get<Kernel>(steps[0]);
  EXPECT_EQ(kernel.shared, 1);
  EXPECT_EQ(kernel.nests.size(), 2);
  EXPECT_EQ(kernel.scratch.size(), 2);
  EXPECT_EQ(kernel.results.size(), 1);
}

TEST_F(Passes, AColumnReductionEndsBeforeItsReaderStarts) {
  EXPECT_EQ(schedule({map(PointOp::Sub, {x, largest(x, 0)})}).size(), 2);
}

TEST_F(Passes, AWriteTakesOverABufferOnlyIfNothingReadsItLater) {
  const auto takes_over = [&](bool read_later) {
    const Graph before = graph;
    const ValueId base = map(PointOp::Exp, {x});
    const ValueId row = view(base, IndexMap::following(1, {-1, 0}), {width});
    const ValueId written =
        graph.add(Write{}, {base, row, map(PointOp::Neg, {row})}, DType::F32, {rows, width});
    const Schedule steps = schedule(read_later ? std::vector{written, base} : std::vector{written});
    graph = before;
    return std::ranges::any_of(steps, [&](const auto& step) {
      return std::ranges::count(std::get<Kernel>(step).results, std::pair(written, base)) > 0;
    });
  };
  EXPECT_TRUE(takes_over(false));
  EXPECT_FALSE(takes_over(true));
}

TEST_F(Passes, OnlyTheRowThatIsReadIsComputed) {
  graph.scope->assume(ge(rows, 3));
  const ValueId y = map(PointOp::Exp, {x});
  IndexMap third = IndexMap::following(1, {-1, 0});
  third.dims[0].offset = 2;
  graph.outputs = {
      map(PointOp::Neg, {view(map(PointOp::Sub, {y, largest(y, 1)}), third, {width})})};
  EXPECT_THAT(to_string(narrow_to_slices(graph)),
              HasSubstr("%1: f32[1, width] = view(%0, [2, i1])\n%2: f32[1, width] = exp(%1)"));
  graph.outputs.push_back(y);
  EXPECT_THAT(to_string(narrow_to_slices(graph)), HasSubstr("f32[rows, width] = exp(%0)"));
}

class Partitioning : public Passes {
 protected:
  /// Ends the forward, and gives the backward this many tangents.
  std::vector<ValueId> begin_backward(int count) {
    joint = {.forward_nodes = graph.nodes.size(), .forward_symbols = 2, .subgraphs = {{}}};
    for (int i = 0; i < count; ++i)
      joint.subgraphs[0].tangents.push_back(graph.add(Input{i}, {}, DType::F32, {rows, width}));
    return joint.subgraphs[0].tangents;
  }

  Partition split(ValueId gradient) {
    joint.subgraphs[0].nodes = {joint.forward_nodes, graph.nodes.size()};
    joint.subgraphs[0].gradients = {gradient};
    joint.graph = graph;
    return partition(joint);
  }

  JointGraph joint;
};

TEST_F(Partitioning, WhatAnAbsentTangentFeedsIsSkipped) {
  const ValueId root = map(PointOp::Sqrt, {x});
  graph.outputs = {map(PointOp::Neg, {x}), root};
  const std::vector<ValueId> tangents = begin_backward(2);
  const Partition parts =
      split(map(PointOp::Sub, {map(PointOp::Div, {tangents[1], root}), tangents[0]}));
  EXPECT_THAT(parts.forward.saved, ElementsAre());  // the caller has it already

  std::vector<bool> wanted = {true};
  const Graph backward = specialize_backward(parts.subgraphs[0], {true, false}, wanted);
  verify(backward);
  EXPECT_THAT(to_string(backward), Not(HasSubstr("div")));
  std::ignore = specialize_backward(parts.subgraphs[0], {false, false}, wanted);
  EXPECT_FALSE(wanted[0]);
}

TEST_F(Partitioning, OneValueIsSavedInPlaceOfThoseThatFollowFromIt) {
  const ValueId product = graph.add(Matmul{}, {x, transpose(x)}, DType::F32, {rows, width});
  const ValueId a = map(PointOp::Sin, {product});
  const ValueId b = map(PointOp::Cos, {a});
  graph.outputs = {map(PointOp::Neg, {b})};
  const ValueId tangent = begin_backward(1)[0];
  const Partition parts = split(map(PointOp::Mul, {map(PointOp::Mul, {tangent, b}), a}));
  EXPECT_THAT(parts.forward.saved, ElementsAre(product));
  EXPECT_THAT(to_string(parts.subgraphs[0].graph), HasSubstr("cos"));
}

TEST_F(Partitioning, AnInputThatEagerDoesNotSaveIsNotReadAgain) {
  const ValueId y = map(PointOp::Neg, {x});
  graph.outputs = {map(PointOp::Sin, {y})};
  const ValueId tangent = begin_backward(1)[0];
  EXPECT_THAT(split(map(PointOp::Mul, {tangent, y})).forward.saved, ElementsAre(y));
}

TEST(MinCut, KeepsTheCheapestSetAndOnATieTheLatest) {
  // 2 and 3 are needed, and both follow from 1, which follows from 0.
  std::vector<CutVertex> vertices = {{5}, {3, false, {0}}, {2, true, {1}}, {2, true, {1}}};
  EXPECT_THAT(min_cut(vertices), ElementsAre(false, true, false, false));
  vertices[1].cost = 4;
  EXPECT_THAT(min_cut(vertices), ElementsAre(false, false, true, true));
  vertices[0].cost = 1;
  EXPECT_THAT(min_cut(vertices), ElementsAre(true, false, false, false));
}

}  // namespace
}  // namespace pliant::passes
