#include "backend/cpu/convert.h"

#include <deque>

#include "backend/cpu/loops.h"

namespace pliant::cpu {
namespace {

using ir::DType;

const BodyCode& cast(DType from, DType to) {
  using Code = kernel::Instruction::Code;
  constexpr size_t kCount = static_cast<size_t>(DType::F64) + 1;
  // Never destroyed, since threads may outlive exit. Each is compiled when it is first run.
  static const auto* const table = [] {
    auto* const all = new std::deque<BodyCode>;
    for (size_t i = 0; i < kCount * kCount; ++i) {
      const auto source = static_cast<DType>(i / kCount);
      const auto target = static_cast<DType>(i % kCount);
      all->emplace_back(kernel::Body{{Code::Load, source, ir::PointOp::Copy, 0},
                                     {Code::Apply,
                                      target,
                                      source == target ? ir::PointOp::Copy : ir::PointOp::Cast,
                                      -1,
                                      {0}},
                                     {Code::Store, target, ir::PointOp::Copy, 1, {1}}},
                        std::make_shared<kernel::Costs>());
    }
    return all;
  }();
  return (*table)[static_cast<size_t>(from) * kCount + static_cast<size_t>(to)];
}

}  // namespace

void convert(const Stored& from, int64_t rows, int64_t columns, DType dtype, void* to,
             int64_t row_stride) {
  if (rows == 0 || columns == 0) return;
  const DType source = dtype_of(from.element);
  const std::array cursors = {const_cast<char*>(from.data), static_cast<char*>(to)};
  const std::array<int64_t, 2> row_steps = {from.row_stride * bytes(source),
                                            row_stride * bytes(dtype)};
  const std::array<int64_t, 2> steps = {from.column_stride * bytes(source), bytes(dtype)};
  cast(source, dtype)
      .select(steps.data())(cursors.data(), row_steps.data(), steps.data(), nullptr, rows, columns);
}

}  // namespace pliant::cpu
