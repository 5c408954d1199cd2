// The ops on the rows of a jagged batch that dense ops cannot express. A jagged batch is values,
// with the tokens along one dimension, and offsets.
#include "aten/tensors.h"

namespace pliant::runtime {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

std::vector<int64_t> numbers_of(const Tensor& list) {
  const Tensor wide = list.to(at::kLong).contiguous();
  return {wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel()};
}

void check_rows(const Tensor& values, int64_t dim, const Tensor& offsets,
                const OptionalTensor& lengths) {
  for (const auto& [name, list] :
       {std::pair("offsets", offsets), {"lengths", lengths.value_or(offsets)}}) {
    TORCH_CHECK(list.scalar_type() == at::kLong || list.scalar_type() == at::kInt, "the ", name,
                " of a jagged tensor must be int32 or int64, not ", list.scalar_type());
    TORCH_CHECK(list.dim() == 1, "the ", name, " of a jagged tensor must have one dimension, not ",
                list.dim());
  }
  const int64_t rows = offsets.size(0) - 1;
  TORCH_CHECK(
      rows >= 0,
      "the offsets of a jagged tensor need one entry more than it has rows, and there are none");
  TORCH_CHECK(!lengths || lengths->size(0) == rows, "a jagged tensor has offsets for ", rows,
              " rows, and lengths for ", lengths->size(0));
  const int64_t tokens = values.size(dim);
  const std::vector<int64_t> starts = numbers_of(offsets);
  const std::vector<int64_t> used = lengths ? numbers_of(*lengths) : std::vector<int64_t>();
  TORCH_CHECK(starts[0] >= 0 && starts[0] <= tokens, "row 0 of a jagged tensor starts at ",
              starts[0], ", outside its ", tokens, " values");
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t start = starts[row];
    const int64_t end = starts[row + 1];
    TORCH_CHECK(end >= start, "row ", row, " of a jagged tensor starts at ", start, " and ends at ",
                end, ": offsets must not decrease");
    TORCH_CHECK(end <= tokens, "row ", row, " of a jagged tensor ends at ", end, ", past its ",
                tokens, " values");
    TORCH_CHECK(!lengths || (used[row] >= 0 && used[row] <= end - start), "row ", row,
                " of a jagged tensor has length ", used[row], ", but room for ", end - start);
  }
}

/// Calls `visit(row, start, end)`. A plan tests the offsets last, so bad ones must do no harm here.
template <class Visit>
void for_each_row(const Tensor& offsets, int64_t tokens, const Visit& visit) {
  const std::vector<int64_t> bounds = numbers_of(offsets);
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

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_FRAGMENT(pliant, m) {
  m.def("_check_rows(Tensor values, int dim, Tensor offsets, Tensor? lengths) -> ()");
  m.def("_token_rows(Tensor offsets, SymInt tokens) -> Tensor");
  m.def("_mute_holes(Tensor x, Tensor inside) -> Tensor");
  m.def("_segment_cumsum(Tensor values, Tensor offsets, bool backwards) -> Tensor");
}
TORCH_LIBRARY_IMPL(pliant, CPU, m) {
  m.impl("_check_rows", check_rows);
  m.impl("_token_rows", token_rows);
  m.impl("_mute_holes", [](const Tensor& x, const Tensor& /*inside*/) { return x.clone(); });
  m.impl("_segment_cumsum", segment_cumsum);
}
// NOLINTEND

}  // namespace pliant::runtime
