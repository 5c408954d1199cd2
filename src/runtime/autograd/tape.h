// What it takes to make eager's own autograd nodes after a compiled forward. A plan takes plain
// gradients, and has no derivative. Any other backward runs on those nodes.
#pragma once

#include "ir/layout.h"
#include "runtime/autograd/nodes.h"

namespace pliant::runtime {

struct StageTape;

struct Tape {
  /// A function of the front end that makes a sharded tensor, or takes one apart.
  struct Conversion {
    std::function<at::Tensor(const at::Tensor&, at::IntArrayRef)> function;
    std::vector<ir::Expr> numbers;
  };

  std::vector<std::shared_ptr<const StageTape>> stages;  // null for a user backward
};

}  // namespace pliant::runtime
