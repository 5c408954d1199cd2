#pragma once

#include "backend/backend.h"

namespace pliant::runtime {

/// Computes one node with ATen's ops. See passes/reference.h.
at::Tensor run_reference(const ir::Reference& call, const backend::Backend& backend,
                         const Tensors& operands, at::IntArrayRef numbers);

}  // namespace pliant::runtime
