#include "passes/arrange.h"

#include <algorithm>

namespace pliant::passes {
namespace {

using ir::Expr;
using ir::Sizes;

void spread_scratch(Kernel& kernel) {
  for (LoopNest& nest : kernel.nests) {
    for (auto& [buffer, address] : nest.cursors) {
      const auto scratch = std::ranges::find(kernel.scratch, buffer, &Scratch::value);
      if (scratch == kernel.scratch.end()) continue;
      Expr stride = scratch->row_elements;
      for (size_t loop = kernel.shared; loop-- > 0; stride = stride * nest.extents[loop])
        address.strides[loop] = stride;
    }
  }
}

/// Makes rows of the loops that the one nest does not reduce over.
void move_reduced_loops_inside(Kernel& kernel) {
  LoopNest& nest = kernel.nests[0];
  const auto total = std::ranges::find_if(nest.body, &kernel::Instruction::reduces);
  kernel.shared = 0;
  if (total == nest.body.end()) return;
  const Sizes steps = nest.cursors[total->slot].address.strides;
  ir::Order order = ir::contiguous_order(steps.size());
  std::ranges::sort(order, {}, [&](int d) { return std::pair(steps[d] == 0, d); });
  kernel.shared = steps.size() - std::ranges::count(steps, Expr(0));
  kernel.rows_are_adjacent = kernel.shared < steps.size() && steps.back() != 0;
  const auto permute = [&](Sizes& list) {
    const Sizes old = list;
    std::ranges::transform(order, list.begin(), [&](int d) { return old[d]; });
  };
  permute(nest.extents);
  for (Cursor& cursor : nest.cursors) permute(cursor.address.strides);
}

bool runs_on(const LoopNest& nest, size_t inner) {
  return std::ranges::all_of(nest.cursors, [&](const Cursor& cursor) {
    const Sizes& strides = cursor.address.strides;
    return strides[inner - 1] == strides[inner] * nest.extents[inner];
  });
}

void merge_with_outer(LoopNest& nest, size_t inner) {
  nest.extents[inner] = nest.extents[inner] * nest.extents[inner - 1];
  nest.extents.erase(nest.extents.begin() + inner - 1);
  for (auto& [buffer, address] : nest.cursors)
    address.strides.erase(address.strides.begin() + inner - 1);
}

}  // namespace

void arrange_for_gpu(Kernel& kernel) {
  if (kernel.nests.empty()) return;
  spread_scratch(kernel);
  if (kernel.nests.size() == 1 && kernel.scratch.empty()) move_reduced_loops_inside(kernel);
  for (LoopNest& nest : kernel.nests) {
    for (size_t loop = nest.extents.size(); loop-- > kernel.shared + 1;) {
      if (runs_on(nest, loop)) merge_with_outer(nest, loop);
    }
  }
  for (size_t loop = kernel.shared; loop-- > 1;) {
    if (!std::ranges::all_of(kernel.nests, [&](const LoopNest& x) { return runs_on(x, loop); }))
      continue;
    for (LoopNest& nest : kernel.nests) merge_with_outer(nest, loop);
    --kernel.shared;
  }
}

}  // namespace pliant::passes
