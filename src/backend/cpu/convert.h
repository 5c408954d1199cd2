#pragma once

#include "backend/cpu/gemm.h"

namespace pliant::cpu {

/// Casts a matrix of single numbers into rows that are contiguous, on this thread.
void convert(const Stored& from, int64_t rows, int64_t columns, ir::DType dtype, void* to,
             int64_t row_stride);

}  // namespace pliant::cpu
