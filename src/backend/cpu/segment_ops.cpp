// The ops on the rows of a jagged batch that dense ops cannot express. A jagged batch is values,
// with the tokens along one dimension, and offsets.

#include "backend/cpu/pool.h"
#include "ops/checks.h"

namespace pliant::cpu {
namespace {

using at::Tensor;

/// Calls `visit(row, start, end)`. A plan tests the offsets last, so bad ones must do no harm here.
template <class Visit>
void for_each_row(const Tensor& offsets, int64_t tokens, const Visit& visit) {
  const std::vector<int64_t> bounds = ops::read_integers(offsets);
  TORCH_CHECK(!bounds.empty() && bounds.front() == 0 && bounds.back() == tokens &&
                  std::ranges::is_sorted(bounds),
              "the offsets do not cover the values");
  for (size_t row = 0; row + 1 < bounds.size(); ++row) visit(row, bounds[row], bounds[row + 1]);
}

Tensor token_rows(const Tensor& offsets, int64_t tokens) {
  const Tensor result = allocate({tokens}, {0}, at::kLong);
  auto* const out = result.mutable_data_ptr<int64_t>();
  for_each_row(offsets, tokens, [&](int64_t row, int64_t start, int64_t end) {
    std::fill(out + start, out + end, row);
  });
  return result;
}

template <class T>
void scan_rows(const Tensor& values, const Tensor& offsets, bool backwards) {
  const int64_t width = c10::multiply_integers(values.sizes().slice(1));
  T* const data = values.mutable_data_ptr<T>();
  for_each_row(offsets, values.size(0), [&](int64_t /*row*/, int64_t start, int64_t end) {
    const int64_t step = backwards ? -width : width;
    for (int64_t k = 1; k < end - start; ++k) {
      T* const token = data + (backwards ? end - 1 - k : start + k) * width;
      for (int64_t i = 0; i < width; ++i) token[i] += token[i - step];
    }
  });
}

Tensor segment_cumsum(const Tensor& values, const Tensor& offsets, bool backwards) {
  const bool is_real = values.is_floating_point();
  TORCH_CHECK(values.dim() > 0 && !values.is_complex(),
              "a ragged cumsum takes real values with a dimension of tokens");
  const Tensor wide =
      values.to(is_real ? at::kDouble : at::kLong, false, true, at::MemoryFormat::Contiguous);
  is_real ? scan_rows<double>(wide, offsets, backwards)
          : scan_rows<int64_t>(wide, offsets, backwards);
  return wide.to(values.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(pliant, CPU, m) {  // NOLINT: torch's registration macro
  m.impl("_token_rows", token_rows);
  m.impl("_segment_cumsum", segment_cumsum);
}

}  // namespace pliant::cpu
