// The ops on the rows of a jagged batch that dense ops cannot express, in ATen's ops on a GPU.

#include "aten/keys.h"
#include "ops/checks.h"

namespace pliant::cuda {
namespace {

using at::Tensor;

/// It does not wait, so it cannot test the offsets. Whatever they hold, each result is a row.
Tensor token_rows(const Tensor& offsets, int64_t tokens) {
  const int64_t rows = offsets.numel() - 1;
  TORCH_CHECK(offsets.dim() == 1 && rows >= (tokens > 0 ? 1 : 0),
              "the offsets do not cover the values");
  const aten::BelowAutograd below;
  const at::TensorOptions options = offsets.options().dtype(at::kLong);
  if (rows <= 1) return at::zeros({tokens}, options);
  const Tensor between = offsets.slice(0, 1, rows).to(at::kLong).contiguous();
  return at::searchsorted(between, at::arange(tokens, options), /*out_int32=*/false,
                          /*right=*/true);
}

/// Integers lose nothing in a sum over all rows, from which the other rows' part is then taken.
Tensor scan_integers(const Tensor& x, const Tensor& offsets, const Tensor& rows, bool backwards) {
  const Tensor through = x.cumsum(0);
  const Tensor before = through - x;
  const Tensor bounds = offsets.to(at::kLong);
  const Tensor edges = (backwards ? bounds.slice(0, 1) - 1 : bounds).clamp(0, x.size(0) - 1);
  const Tensor edge = edges.index_select(0, rows);
  return backwards ? through.index_select(0, edge) - before
                   : through - before.index_select(0, edge);
}

/// In place. Each step doubles the span that a token has summed, within its own row.
Tensor scan_reals(const Tensor& x, const Tensor& rows, bool backwards) {
  const Tensor nothing = x.new_full({}, -0.0);
  const Tensor column = rows.unsqueeze(1);
  for (int64_t span = 1; span < x.size(0); span *= 2) {
    const auto part = [&](const Tensor& y, bool late) {
      return y.narrow(0, late ? span : 0, y.size(0) - span);
    };
    const Tensor in_one_row = part(column, false) == part(column, true);
    part(x, !backwards).add_(at::where(in_one_row, part(x, backwards), nothing));
  }
  return x;
}

Tensor segment_cumsum(const Tensor& values, const Tensor& offsets, bool backwards) {
  const aten::BelowAutograd below;
  const Tensor wide = ops::widened_for_cumsum(values);
  const Tensor bounds = offsets.to(values.device());
  const Tensor rows = token_rows(bounds, values.size(0));
  if (values.numel() == 0) return wide.to(values.scalar_type());
  const Tensor x = wide.view({values.size(0), -1});
  const Tensor sums = values.is_floating_point() ? scan_reals(x, rows, backwards)
                                                 : scan_integers(x, bounds, rows, backwards);
  return sums.view(values.sizes()).to(values.scalar_type());
}

Tensor segment_matmul(const Tensor& x, const Tensor& offsets, const Tensor& w) {
  const std::vector<int64_t> starts = ops::check_segment_matmul(x, offsets, w).starts;
  const aten::BelowAutograd below;
  const Tensor result = x.new_empty({x.size(0), w.size(2)});
  for (int64_t row = 0; row < w.size(0); ++row) {
    if (starts[row] == starts[row + 1]) continue;
    Tensor part = result.slice(0, starts[row], starts[row + 1]);
    at::mm_out(part, x.slice(0, starts[row], starts[row + 1]), w[row]);
  }
  return result;
}

Tensor segment_outer(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  const std::vector<int64_t> starts = ops::check_segment_outer(a, b, offsets).starts;
  const aten::BelowAutograd below;
  const Tensor result = a.new_zeros({offsets.numel() - 1, a.size(1), b.size(1)});
  for (int64_t row = 0; row < result.size(0); ++row) {
    if (starts[row] == starts[row + 1]) continue;
    Tensor part = result[row];
    at::mm_out(part, a.slice(0, starts[row], starts[row + 1]).t(),
               b.slice(0, starts[row], starts[row + 1]));
  }
  return result;
}

void add_kernels(torch::Library& m) {
  m.impl("_token_rows", token_rows);
  m.impl("_segment_cumsum", segment_cumsum);
  m.impl("_segment_matmul", segment_matmul);
  m.impl("_segment_outer", segment_outer);
}

}  // namespace

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(pliant, CUDA, m) { add_kernels(m); }
TORCH_LIBRARY_IMPL(pliant, PrivateUse1, m) { add_kernels(m); }
// NOLINTEND

}  // namespace pliant::cuda
