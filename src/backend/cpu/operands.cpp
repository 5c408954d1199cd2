#include "backend/cpu/operands.h"

namespace pliant::runtime {

std::vector<int64_t> read_offsets(const char* op, const at::Tensor& offsets, int64_t total) {
  TORCH_CHECK(offsets.scalar_type() == at::kLong && offsets.dim() == 1 && offsets.numel() > 0, op,
              ": expected int64 offsets of size [rows + 1], but got ", offsets.scalar_type(),
              " of size ", offsets.sizes());
  const auto given = offsets.accessor<const int64_t, 1>();
  std::vector<int64_t> entries(given.size(0));
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    entries[i] = given[i];
    TORCH_CHECK(i == 0 || entries[i - 1] <= entries[i], op, ": offsets decrease at row ", i - 1,
                ", from ", entries[i - 1], " to ", entries[i]);
  }
  TORCH_CHECK(entries.front() == 0 && entries.back() == total, op, ": expected offsets from 0 to ",
              total, ", but they run from ", entries.front(), " to ", entries.back());
  return entries;
}

at::ScalarType working_type(const char* op, at::TensorList operands) {
  const at::ScalarType type = operands[0].scalar_type();
  for (const at::Tensor& operand : operands) {
    TORCH_CHECK(operand.scalar_type() == type, op, ": expected operands of one dtype, but got ",
                type, " and ", operand.scalar_type());
  }
  TORCH_CHECK(at::isFloatingType(type), op, ": expected a floating-point dtype, but got ", type);
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace pliant::runtime
