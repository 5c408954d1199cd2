#include "support/graph_fixture.h"

namespace pliant::ir {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Ir : public GraphTest {
 protected:
  void expect_fault(const std::string& text) {
    EXPECT_THAT([&] { verify(graph); }, ThrowsMessage<std::logic_error>(HasSubstr(text)));
  }
};

TEST_F(Ir, PrintsViewsAndWrites) {
  const ValueId column = view(x, {1, {Affine::unit(1, 0), {width - 1, {0}}}}, {rows});
  const ValueId zero = graph.add(Fill{0}, {}, DType::F32, {}, {}, "model.py:7");
  graph.outputs = {graph.add(Write{}, {x, column, zero}, DType::F32, {rows, width}, {1, 0})};
  verify(graph);
  EXPECT_EQ(to_string(graph),
            "%0: f32[rows, width] = input(0)\n"
            "%1: f32[rows] = view(%0, [i0, width - 1])\n"
            "# model.py:7\n"
            "%2: f32[] = fill(0)\n"
            "%3: f32[rows, width] order [1, 0] = write(%0, %1, %2)\n"
            "return %3\n");
}

TEST_F(Ir, VerifierNamesTheNodeAndItsLine) {
  graph.add(Map{PointOp::Add}, {x, transpose(x)}, DType::F32, {rows, width}, {}, "model.py:9");
  expect_fault("model.py:9: add(%0, %1): an operand's sizes differ");
}

TEST_F(Ir, VerifierRejectsAUseBeforeItsDefinition) {
  map(PointOp::Neg, {x});
  std::swap(graph.nodes[0], graph.nodes[1]);
  expect_fault("not defined yet");
}

TEST_F(Ir, VerifierRejectsAWriteToAStranger) {
  graph.add(Write{}, {x, map(PointOp::Neg, {x}), x}, DType::F32, {rows, width});
  expect_fault("not a view of the base");
}

TEST_F(Ir, VerifierRejectsArithmeticInHalfPrecision) {
  const ValueId half = graph.add(Map{PointOp::Cast}, {x}, DType::F16, {rows, width});
  graph.add(Map{PointOp::Neg}, {half}, DType::F16, {rows, width});
  expect_fault("half precision");
}

TEST_F(Ir, VerifierRejectsASizeOfAnotherCapture) {
  shape::Scope other;
  graph.add(Fill{other.declare(shape::InputNumber{0}, "n", shape::Type::Int, 2)}, {}, DType::I64,
            {});
  expect_fault("another capture");
}

TEST_F(Ir, AReshapeIsAViewOnlyOfDimensionsThatFollowEachOther) {
  const Affine contiguous = layout_of({{0, 1}}, {rows, width});
  const Affine transposed = layout_of({{1, 0}}, {rows, width});
  EXPECT_THAT(reshape_layout(contiguous, {rows, width}, {width, rows})->strides,
              ElementsAre(rows, 1));
  EXPECT_FALSE(reshape_layout(transposed, {rows, width}, {rows * width}));
  EXPECT_TRUE(split_map({rows, width * 4}, {rows, 1, width, 4}));
  EXPECT_FALSE(split_map({rows, width}, {rows * width}));
}

TEST_F(Ir, TheFirstOperandThatCanTellDecidesTheOrder) {
  const Sizes row_major = {width, 1};
  const Sizes column_major = {1, rows};
  const Sizes repeated = {0, 1};
  EXPECT_THAT(pointwise_order({rows, width}, {row_major, column_major}), ElementsAre(0, 1));
  EXPECT_THAT(pointwise_order({rows, width}, {repeated, column_major}), ElementsAre(1, 0));
}

}  // namespace
}  // namespace pliant::ir
