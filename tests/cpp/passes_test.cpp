#include "graph_fixture.h"
#include "passes/fuse.h"
#include "passes/legalize.h"
#include "passes/partition.h"
#include "passes/simplify.h"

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
  EXPECT_EQ(kernel.stages.size(), 2);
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

TEST_F(Passes, BackwardSavesWhatItReadsAndSkipsWhatAnAbsentTangentFeeds) {
  const ValueId root = map(PointOp::Sqrt, {x});
  graph.outputs = {map(PointOp::Neg, {x}), root};
  JointGraph joint{.forward_nodes = graph.nodes.size(), .forward_symbols = 2};
  for (const int i : {0, 1})
    joint.tangents.push_back(graph.add(Input{i}, {}, DType::F32, {rows, width}));
  joint.gradients = {
      map(PointOp::Sub, {map(PointOp::Div, {joint.tangents[1], root}), joint.tangents[0]})};
  joint.graph = graph;
  const Partition parts = partition(joint);
  EXPECT_THAT(parts.forward.saved, ElementsAre(root));

  std::vector<bool> wanted = {true};
  const Graph backward = specialize_backward(parts, {true, false}, wanted);
  verify(backward);
  EXPECT_THAT(to_string(backward), Not(HasSubstr("div")));
  std::ignore = specialize_backward(parts, {false, false}, wanted);
  EXPECT_FALSE(wanted[0]);
}

}  // namespace
}  // namespace pliant::passes
