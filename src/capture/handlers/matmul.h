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

/// On the CPU, for a matrix and a bias with a number for each of its columns. All three have one
/// dtype of half precision, to which the result is rounded once.
at::Tensor matmul_add_in_float(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                               const at::Tensor& bias);
/// Of two matrices of bytes on the CPU, in int32.
at::Tensor integer_matmul(Recorder& recorder, const at::Tensor& a, const at::Tensor& b);

}  // namespace pliant::capture
