#include "capture/record/memory_format.h"

namespace pliant::capture {
namespace {

/// The condition for the strides of its size-1 dimensions to decide whether a tensor looks
/// channels-last: it has some, and its other dimensions are in that order.
Expr is_ambiguous(const Window& window) {
  const Sizes& sizes = window.sizes;
  // A one-dimensional convolution makes its operands contiguous, and then adds a dimension.
  if (sizes.size() == 3) return eq(sizes[1], 1) || eq(sizes[2], 1);
  const ir::Order order = *channels_last_order(sizes.size());
  Expr has_unit = Expr::boolean(false);
  Expr in_order = Expr::boolean(true);
  for (size_t i = 0; i < order.size(); ++i) {
    const int outer = order[i];
    has_unit = has_unit || le(sizes[outer], 1);
    for (const int inner : std::span(order).subspan(i + 1)) {
      if (ir::magnitude(window.layout.strides[outer]) < ir::magnitude(window.layout.strides[inner]))
        in_order = in_order && (eq(sizes[outer], 1) || eq(sizes[inner], 1));
    }
  }
  return has_unit && in_order;
}

}  // namespace

bool guard_memory_format(const Traced& tensor) {
  Facts& facts = tensor.recorder()->facts();
  // A backward copies whatever arrives in another layout than it expects.
  if (facts.traces_backward()) return false;
  const Window& window = tensor.window();
  const Expr ambiguous = facts.simplify(is_ambiguous(window));
  if (ambiguous == Expr::boolean(false)) return false;
  UnitStrides& history = tensor.recorder()->builder().unit_strides();
  if (!history[window.unit_strides].is_row_major) {
    if (!facts.guard_layout(ambiguous)) return false;
    facts.guard_layout(eq(product(window.sizes), 0));
  }
  history.guard(facts, window.unit_strides);
  return true;
}

}  // namespace pliant::capture
