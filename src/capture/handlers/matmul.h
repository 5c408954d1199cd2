// Matrix products as nodes of the graph, with derivatives that ask nothing about sizes.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

at::Tensor matmul(Recorder& recorder, const at::Tensor& a, const at::Tensor& b);

/// `matmul(a, b) + bias`, where the bias may broadcast to the product but not beyond it.
at::Tensor matmul_add(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& bias);
/// The same by torch's `addmm`, with the leading dimensions of `a` folded into its rows.
at::Tensor folded_addmm(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                        const at::Tensor& bias);

}  // namespace pliant::capture
