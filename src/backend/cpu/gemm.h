// A matrix product on one thread: the loops and the packing around the generated tiles.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ir/scalar_ops.h"

namespace pliant::cpu {

template <class T>
constexpr ir::DType kDTypeOf = std::is_same_v<T, float> ? ir::DType::F32 : ir::DType::F64;

constexpr int64_t divide_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return divide_up(n, unit) * unit; }

/// The size that cuts `total` most evenly into pieces of at most `most`, a multiple of `unit`.
constexpr int64_t even_piece(int64_t total, int64_t most, int64_t unit) {
  return total <= most ? total : round_up(divide_up(total, divide_up(total, most)), unit);
}

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  [[nodiscard]] T* row(int64_t i) const { return data + i * row_stride; }
  [[nodiscard]] Matrix from(int64_t i, int64_t j = 0) const {
    return {row(i) + j * column_stride, row_stride, column_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
};

/// C = scale A B, in float or double. Only C is written.
template <class T>
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Matrix<T> a;
  Matrix<T> b;
  Matrix<T> c;  // its rows are contiguous
  T scale = 1;
  bool accumulate = false;  // adds to C
  bool padded = false;      // each row of C may be overwritten up to a multiple of 64 bytes
};

template <class T>
void multiply(const Product<T>& product);

}  // namespace pliant::cpu
