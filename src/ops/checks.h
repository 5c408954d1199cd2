// What pliant's own operators ask of their arguments, on any device.
#pragma once

#include "aten/torch.h"

namespace pliant::ops {

/// A copy on the host, which waits for the tensor's device.
std::vector<int64_t> read_integers(const at::Tensor& list);

/// The entries of int64 offsets, verified to run from 0 to `total` without decreasing.
std::vector<int64_t> read_offsets(const char* op, const at::Tensor& offsets, int64_t total);

/// Raises unless the offsets and lengths describe rows within this dimension of the values.
void check_rows(const at::Tensor& values, int64_t dim, const at::Tensor& offsets,
                const std::optional<at::Tensor>& lengths);

void check_one_device(const char* op, at::TensorList operands);

/// The type that these operands are computed in: float32, or float64 if that is theirs. Raises
/// unless they have one floating-point type and one device.
at::ScalarType working_type(const char* op, at::TensorList operands);

struct SegmentProduct {
  std::vector<int64_t> starts;  // the offsets, which may have been on either device
  at::ScalarType type;          // the working type
};

SegmentProduct check_segment_matmul(const at::Tensor& x, const at::Tensor& offsets,
                                    const at::Tensor& w);
SegmentProduct check_segment_outer(const at::Tensor& a, const at::Tensor& b,
                                   const at::Tensor& offsets);

/// A contiguous copy in the 64 bits that a ragged cumsum works in.
at::Tensor widened_for_cumsum(const at::Tensor& values);

}  // namespace pliant::ops
