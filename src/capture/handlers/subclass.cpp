// A traced tensor is a tensor subclass to torch's C++, which then avoids reading data and writing
// in place (`isTensorSubclassLike`). These are the ops where that other path could be told from
// eager's. test_subclass_paths.py lists every such place, and says why the rest are harmless.
#include "capture/autograd/derivative.h"
#include "capture/handlers/handlers.h"

namespace pliant::capture {
namespace {

/// The other path checks no label, and takes the labels' order of dimensions.
Stack one_hot(OpCall& call) {
  call.run_example();
  Builder& builder = call.builder;
  const Val labels = call.value(0);
  Sizes sizes = labels.sizes();
  Expr classes = call.number(1);
  if (call.facts.guard(eq(classes, -1))) {
    call.facts.require(ne(product(sizes), 0));
    const Val largest = builder.reduce(PointOp::Max, labels, ir::contiguous_order(sizes.size()));
    classes = builder.read_number(largest, call.example().size(-1) - 1, "label") + 1;
  }
  call.facts.require(gt(classes, 0));
  builder.fail_if_any((labels < 0) | (labels >= labels.like(classes)));
  const std::vector<int> leading = ir::contiguous_order(sizes.size());
  sizes.push_back(classes);
  call.yield(builder.view(labels, ir::IndexMap::following(sizes.size(), leading), sizes) ==
             builder.iota(sizes, leading.size()));
  return call.results();
}

/// The other path is eager's only if there is a gradient. It checks less, and may be channels-last.
Stack max_pool1d(OpCall& call) {
  if (needs_gradient(call.tensor(0))) throw Decline();
  return uncast_library_call(call);
}

/// The gradient of `max()` and `min()`, shared among the ties. The other path multiplies by a mask,
/// which turns an infinite gradient into NaN for all the other elements.
void share_among_extremes(OpCall& call, const at::Tensor& result) {
  differentiate({call.tensor(0)}, {result}, {call.tensor(0), result},
                [](const Tensors& gradients, const Tensors& saved, auto&&) {
                  const at::Tensor ties = saved[0].eq(saved[1]).logical_or(saved[0].isnan());
                  return Tensors{at::where(ties, gradients[0] / ties.sum(), 0)};
                });
}

}  // namespace

void add_subclass_handlers(Handlers& handlers) {
  handlers.pure["one_hot"] = one_hot;
  handlers.pure["max_pool1d"] = max_pool1d;
  // The other path does not check `q`, and breaks ties another way.
  handlers.pure["quantile"] = handlers.pure["nanquantile"] = library_call;
  // The other path computes the vectors too, by another algorithm.
  for (const char* name : {"linalg_eigvals", "linalg_eigvalsh", "linalg_svdvals"})
    handlers.pure[name] = library_call;
  handlers.derivatives["max."] = handlers.derivatives["min."] = share_among_extremes;
}

}  // namespace pliant::capture
