#include "ops/checks.h"

namespace pliant::ops {

std::vector<int64_t> read_integers(const at::Tensor& list) {
  const bool is_ready = list.is_cpu() && list.scalar_type() == at::kLong;
  const at::Tensor wide = (is_ready ? list : list.to(at::kCPU, at::kLong)).contiguous();
  // Not `const_data_ptr<T>`, which clang names otherwise than torch 2.11's library does.
  const auto* const data = static_cast<const int64_t*>(wide.const_data_ptr());
  return {data, data + wide.numel()};
}

std::vector<int64_t> read_offsets(const char* op, const at::Tensor& offsets, int64_t total) {
  TORCH_CHECK(offsets.scalar_type() == at::kLong && offsets.dim() == 1 && offsets.numel() > 0, op,
              ": expected int64 offsets of size [rows + 1], but got ", offsets.scalar_type(),
              " of size ", offsets.sizes());
  std::vector<int64_t> entries = read_integers(offsets);
  for (size_t i = 1; i < entries.size(); ++i) {
    TORCH_CHECK(entries[i - 1] <= entries[i], op, ": offsets decrease at row ", i - 1, ", from ",
                entries[i - 1], " to ", entries[i]);
  }
  TORCH_CHECK(entries.front() == 0 && entries.back() == total, op, ": expected offsets from 0 to ",
              total, ", but they run from ", entries.front(), " to ", entries.back());
  return entries;
}

void check_rows(const at::Tensor& values, int64_t dim, const at::Tensor& offsets,
                const std::optional<at::Tensor>& lengths) {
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
  const std::vector<int64_t> starts = read_integers(offsets);
  const std::vector<int64_t> used = lengths ? read_integers(*lengths) : std::vector<int64_t>();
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

void check_one_device(const char* op, at::TensorList operands) {
  for (const at::Tensor& operand : operands) {
    TORCH_CHECK(operand.device() == operands[0].device(), op,
                ": expected operands on one device, but got ", operands[0].device(), " and ",
                operand.device());
  }
}

at::ScalarType working_type(const char* op, at::TensorList operands) {
  check_one_device(op, operands);
  const at::ScalarType type = operands[0].scalar_type();
  for (const at::Tensor& operand : operands) {
    TORCH_CHECK(operand.scalar_type() == type, op, ": expected operands of one dtype, but got ",
                type, " and ", operand.scalar_type());
  }
  TORCH_CHECK(at::isFloatingType(type), op, ": expected a floating-point dtype, but got ", type);
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

SegmentProduct check_segment_matmul(const at::Tensor& x, const at::Tensor& offsets,
                                    const at::Tensor& w) {
  constexpr const char* kOp = "segment_matmul";
  TORCH_CHECK(
      x.dim() == 2 && w.dim() == 3 && x.size(1) == w.size(1) && offsets.numel() == w.size(0) + 1,
      kOp, ": expected [tokens, k], [rows + 1] and [rows, k, n], but got ", x.sizes(), ", ",
      offsets.sizes(), " and ", w.sizes());
  return {read_offsets(kOp, offsets, x.size(0)), working_type(kOp, {x, w})};
}

SegmentProduct check_segment_outer(const at::Tensor& a, const at::Tensor& b,
                                   const at::Tensor& offsets) {
  constexpr const char* kOp = "segment_outer";
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(0) == b.size(0), kOp,
              ": expected [tokens, m] and [tokens, n], but got ", a.sizes(), " and ", b.sizes());
  return {read_offsets(kOp, offsets, a.size(0)), working_type(kOp, {a, b})};
}

at::Tensor widened_for_cumsum(const at::Tensor& values) {
  TORCH_CHECK(values.dim() > 0 && !values.is_complex(),
              "a ragged cumsum takes real values with a dimension of tokens");
  return values.to(values.is_floating_point() ? at::kDouble : at::kLong, false, true,
                   at::MemoryFormat::Contiguous);
}

}  // namespace pliant::ops
