// The ops that the jagged layer calls, and attention. Their sizes are known, so they bind no
// symbols.
#include "capture/calls/library.h"
#include "capture/rules/rules.h"
#include "capture/rules/view.h"

namespace pliant::capture {
namespace {

Val part(Val line, Expr start, Expr length) {
  const Cut cut = narrow(line.sizes(), 0, start, length);
  return line.builder->view(line, cut.map, cut.sizes);
}

void check_rows(OpCall& call) {
  const Val offsets = call.value(2).to(DType::I64);
  const Expr rows = offsets.sizes()[0] - 1;
  call.facts.require(ge(rows, 0));
  const Val tokens = offsets.like(call.value(0).sizes()[call.dim(1, call.value(0).rank())]);
  call.builder.fail_if_any((offsets < 0) | (offsets > tokens));
  const Val room = part(offsets, 1, rows) - part(offsets, 0, rows);
  if (call.has(3)) {
    call.facts.require(eq(call.value(3).sizes()[0], rows));
    const Val lengths = call.value(3).to(DType::I64);
    call.builder.fail_if_any((lengths < 0) | (lengths > room));
  } else {
    call.builder.fail_if_any(room < 0);
  }
  // These are a copy on the host. Torch's kernels would stop the GPU for good.
  if (call.value(0).is_on_gpu()) call.builder.test_failures();
}

/// A library call whose results have these sizes. They are contiguous, except that dense attention
/// puts the tokens outside the heads.
Rule sized(const std::function<std::vector<Sizes>(const OpCall&)>& predict) {
  return [predict](OpCall& call) {
    const LibraryArguments split(call);
    std::vector<ir::Value> values;
    for (const Sizes& sizes : predict(call))
      values.push_back({.dtype = call.dtype(values.size()),
                        .sizes = sizes,
                        .packing = {sizes.size() == 4 && call.name().starts_with("_attention")
                                        ? ir::Order{0, 2, 1, 3}
                                        : ir::contiguous_order(sizes.size())},
                        .declared = sizes,
                        .device = call.device()});
    const ir::Callee callee{.what = split.op, .groups_heads = call.name() == "_attention"};
    const std::vector<Val> results = call.builder.add_external(ir::Library(callee, split.numbers),
                                                               split.operands, std::move(values));
    for (size_t i = 0; i < results.size(); ++i)
      call.yield(call.recorder.make_tensor(call.recorder.window_on(results[i]), call.example(i)));
  };
}

Expr size(const OpCall& call, size_t i, size_t dim) { return call.value(i).sizes()[dim]; }

}  // namespace

void add_segment_rules(Rules& rules) {
  using Results = std::vector<Sizes>;
  using C = const OpCall&;
  rules["pliant::_check_rows"] = check_rows;
  rules["pliant::_mute_holes"] = [](OpCall& call) {
    call.yield(call.value(0), aten::classify(call.example()).order);
  };
  rules["pliant::_token_rows"] = sized([](C c) { return Results{{c.number(1)}}; });
  rules["pliant::_segment_cumsum"] = sized([](C c) { return Results{c.value(0).sizes()}; });
  rules["pliant::_segment_matmul"] =
      sized([](C c) { return Results{{size(c, 0, 0), size(c, 2, 2)}}; });
  rules["pliant::_segment_outer"] =
      sized([](C c) { return Results{{size(c, 2, 0) - 1, size(c, 0, 1), size(c, 1, 1)}}; });
  rules["pliant::_segment_attention"] = sized([](C c) {
    return Results{{size(c, 0, 0), size(c, 0, 1), size(c, 2, 2)}, {size(c, 0, 0), size(c, 0, 1)}};
  });
  rules["pliant::_attention"] = sized([](C c) {
    return Results{c.value(0).sizes(), {size(c, 0, 0), size(c, 0, 1), size(c, 0, 2)}};
  });
  rules["pliant::_attention_backward"] = rules["pliant::_segment_attention_backward"] = sized(
      [](C c) { return Results{c.value(1).sizes(), c.value(2).sizes(), c.value(3).sizes()}; });
  rules["_assert_async"] = [](OpCall& call) {
    call.facts.require(eq(product(call.value(0).sizes()), 1));
    call.builder.fail_if_any(~call.value(0).to(DType::Bool));
  };
}

}  // namespace pliant::capture
