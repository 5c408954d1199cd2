#include "passes/pipeline.h"
#include "plan/planner.h"
#include "plan/printer.h"
#include "plan/verifier.h"
#include "support/graph_fixture.h"

namespace pliant::plan {
namespace {

using ir::DType;
using ir::PointOp;
using ir::ValueId;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Plans : public ir::GraphTest {
 protected:
  Plan plan_of(const std::vector<ValueId>& outputs, const Interface& interface = {},
               Capabilities capabilities = {}) {
    graph.outputs = outputs;
    Plan plan = make_plan(passes::optimize(graph, interface.written, {.verify = true}), interface,
                          {capabilities});
    verify(plan);
    return plan;
  }

  ValueId constant(const ir::Sizes& sizes) {
    const auto count = static_cast<size_t>(product(sizes).hint());
    return graph.add(ir::Constant{std::make_shared<const ir::Bytes>(count * sizeof(float))}, {},
                     DType::F32, sizes);
  }

  ValueId sort(ValueId operand) {
    const ir::Operator op{.name = "aten::msort", .arguments = {{ir::Argument::Tensor{0}}}};
    const ValueId id = graph.add(ir::Library({op}), {operand}, DType::F32, graph[operand].sizes);
    graph.values[id].declared = graph[id].sizes;
    return id;
  }

  static void expect_fault(const Plan& plan, const char* message) {
    EXPECT_THAT([&] { verify(plan); }, ThrowsMessage<std::logic_error>(HasSubstr(message)));
  }

  void SetUp() override { graph.values[x].declared = graph[x].sizes; }
};

TEST_F(Plans, PrintAllThatTheyDo) {
  graph.checks.push_back({gt(rows, 1), ir::Check::Kind::Branch});
  const Plan plan = plan_of({sort(map(PointOp::Sin, {x}))}, {.reports = {width}});
  EXPECT_EQ(to_string(plan), R"($0: f32[r1!, r2!] = input 0
r5 = multiply_add(r1, 1, -2)
r6 = non_negative(r5)
test r6  # rows >= 2
r7 = multiply(r2, r1)
launch
  $1: f32[r1, r2] = new
  for [r1, r2]:
    cursor 0: $0 from 0 by [r2, 1]
    cursor 1: $1 from 0 by [r2, 1]
    v0 = load.f32 #0
    v1 = sin.f32 v0
    store.f32 #1 v1
free $0
$2: f32[r1, r2] = call aten::msort($1)
free $1
report [r2]
return $2
)");
}

TEST_F(Plans, OutliveTheirGraphAndItsSizes) {
  const Plan plan = plan_of({sort(map(PointOp::Sin, {x}))});
  const std::string text = to_string(plan);
  const std::weak_ptr<shape::Scope> scope = graph.scope;
  graph = {};
  ASSERT_TRUE(scope.expired());
  verify(plan);
  EXPECT_EQ(to_string(plan), text);
}

TEST_F(Plans, HaveEpiloguesOnlyWhereTheBackEndRunsThem) {
  const ValueId weight = graph.add(ir::Input{1}, {}, DType::F32, {width, width});
  graph.values[weight].declared = graph[weight].sizes;
  const ValueId y =
      map(PointOp::Tanh, {graph.add(ir::Matmul{}, {x, weight}, DType::F32, {rows, width})});
  EXPECT_EQ(plan_of({y}, {}, {.epilogues = true}).steps.size(), 1);
  EXPECT_EQ(plan_of({y}, {}, {.epilogues = false}).steps.size(), 2);
}

TEST_F(Plans, ReadAConstantInPlaceAndCopyItToHandItOut) {
  const ValueId table = constant({3});
  Plan plan = plan_of({map(PointOp::Sin, {table}), table});
  ASSERT_EQ(plan.constants.size(), 1);
  EXPECT_EQ(plan.kernels, 1);
  for (const Launch::Result& result : std::get<Launch>(plan.steps[0].work).results)
    EXPECT_EQ(result.takes_over, kNone);

  std::get<Launch>(plan.steps[0].work).results[0].takes_over = plan.constants[0].slot;
  expect_fault(plan, "step 0: a constant is written");
}

TEST_F(Plans, VerifierFindsWhatIsReadWithNoValue) {
  const Plan good = plan_of({map(PointOp::Cos, {sort(map(PointOp::Sin, {x}))})});
  const auto first = [](Plan& plan) -> Launch::LoopNest& {
    return std::get<Launch>(plan.steps[0].work).nests[0];
  };
  Plan plan = good;
  plan.steps[0].dead.push_back(first(plan).cursors[1].slot);
  expect_fault(plan, "step 1: a slot is read after it is freed");

  plan = good;
  plan.steps[0].evaluated = 0;
  expect_fault(plan, "step 0: a register is read before it has a value");

  plan = good;
  first(plan).cursors[0].slot = plan.outputs[0].slot;
  expect_fault(plan, "a slot is read while empty");

  plan = good;
  first(plan).cursors.pop_back();
  expect_fault(plan, "there is no such cursor");

  plan = good;
  first(plan).cursors[0].strides.pop_back();
  expect_fault(plan, "a cursor does not fit its loops");

  plan = good;
  plan.outputs[0].slot = static_cast<int>(plan.slots);
  expect_fault(plan, "at the end");
}

TEST_F(Plans, VerifierFindsAWriteThatCouldNotBeUndone) {
  const ValueId sorted = sort(x);
  const Plan good = plan_of({map(PointOp::Add, {x, sorted})}, {.written = {{0, 0}}});
  ASSERT_TRUE(good.is_in_place(0));
  ASSERT_EQ(good.point_of_no_return, 1);

  Plan plan = good;
  plan.point_of_no_return = 2;
  expect_fault(plan, "an input is written with no way to undo it");
  plan.point_of_no_return = 0;
  expect_fault(plan, "it can miss after the point of no return");
}

}  // namespace
}  // namespace pliant::plan
