// The index maps of torch's views. Each takes the sizes of the source, and adds eager's checks.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

struct Cut {
  ir::IndexMap map;
  Sizes sizes;
};

/// `length` elements from `start`, which the caller has checked.
Cut narrow(const Sizes& sizes, int dim, Expr start, Expr length, Expr step = 1);
/// From the call's arguments `dim, start, end, step`, which begin at `first`.
Cut slice(const OpCall& call, const Sizes& sizes, size_t first);
/// From `dim, index`.
Cut select(const OpCall& call, const Sizes& sizes, size_t first);
/// From `offset, dim1, dim2`.
Cut diagonal(const OpCall& call, const Sizes& sizes, size_t first);

/// What a call of `expand` asks for, with each -1 filled in.
Sizes expanded_sizes(const OpCall& call, const Sizes& sizes);

/// The window with other sizes, if it is a view by what the oracle says.
std::optional<Window> reshape(Facts& facts, const Window& window, const Sizes& sizes,
                              const ir::Oracle& holds);

}  // namespace pliant::capture
