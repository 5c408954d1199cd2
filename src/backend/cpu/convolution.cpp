#include "backend/cpu/convolution.h"

#include "backend/cpu/convolution_blocks.h"
#include "backend/cpu/operands.h"

namespace pliant::cpu {
namespace {

/// One dimension is a single row.
Pair pair_of(at::IntArrayRef numbers, int64_t down) {
  return {numbers.size() == 2 ? numbers[0] : down, numbers.back()};
}

/// The tensor, or a copy if the dimensions from this one on are not contiguous.
at::Tensor contiguous_from(const at::Tensor& x, int64_t dim) {
  int64_t stride = 1;
  for (int64_t d = x.dim(); d-- > dim; stride *= x.size(d)) {
    if (x.size(d) != 1 && x.stride(d) != stride)
      return allocate_contiguous(x.sizes(), at::kFloat).copy_(x);
  }
  return x;
}

Images images_of(const at::Tensor& x) {
  return {elements<float>(x), x.size(0),  x.size(1), pair_of(x.sizes().slice(2), 1),
          x.stride(0),        x.stride(1)};
}

}  // namespace

void convolve_into(const ir::Convolution& op, const at::Tensor& x, const at::Tensor& weight,
                   const at::Tensor& result, const Finish& finish) {
  if (result.numel() == 0) return;
  const aten::BelowAutograd below;
  const at::Tensor in = contiguous_from(x, 2);
  const bool has_taps_outside =
      !op.pools && !weight.is_contiguous() && weight.is_contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor filters = op.pools || has_taps_outside ? weight : contiguous_from(weight, 1);
  const Window window{pair_of(op.pools ? at::IntArrayRef(op.size) : weight.sizes().slice(2), 1),
                      pair_of(op.stride, 1), pair_of(op.padding, 0), pair_of(op.dilation, 1)};
  convolve({images_of(in), images_of(result), window, op.groups,
            op.pools ? Matrix<float>() : Matrix{elements<float>(filters), filters.stride(0)},
            has_taps_outside, op.pools, finish});
}

}  // namespace pliant::cpu
