// The derivative of a library call, taken by torch's own autograd node at run time.
#pragma once

#include "aten/torch.h"
#include "ir/callee.h"

namespace pliant::runtime {

using Devices = ir::ByDevice<c10::Device>;

/// Sets `is_saved` for each of its tensors, given their sizes and which of them need gradients.
void find_saved(ir::Gradient& call, const std::vector<std::vector<int64_t>>& sizes,
                const std::vector<bool>& needs, at::IntArrayRef numbers, Devices devices);

/// The gradients as autograd gives them: in any layout, and undefined where there is none.
Tensors take_gradients(const ir::Gradient& call, const Tensors& operands, at::IntArrayRef numbers,
                       Devices devices, bool fills_with_zeros = false);

/// A gradient as a plan has it: dense, and in eager's order of dimensions.
at::Tensor packed(const at::Tensor& gradient);

/// The results of the node.
Tensors run_gradient(const ir::Gradient& call, const Tensors& operands, at::IntArrayRef numbers,
                     Devices devices);

}  // namespace pliant::runtime
