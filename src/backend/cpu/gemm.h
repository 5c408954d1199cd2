// A matrix product on one thread: the loops and the packing around the generated tiles.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "kernel/tile.h"

namespace pliant::cpu {

template <class T>
constexpr ir::DType kDTypeOf =
    std::is_integral_v<T> ? ir::DType::I32
                          : (std::is_same_v<T, float> ? ir::DType::F32 : ir::DType::F64);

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

/// A matrix whose type is known only at run time.
struct Stored {
  Stored() = default;
  Stored(const void* data, int64_t row_stride, int64_t column_stride, kernel::Element element)
      : data(static_cast<const char*>(data)),
        row_stride(row_stride),
        column_stride(column_stride),
        element(element) {}
  template <std::floating_point T>
  Stored(Matrix<T> matrix)  // NOLINT(google-explicit-constructor): it only forgets the type
      : Stored(matrix.data, matrix.row_stride, matrix.column_stride,
               std::is_same_v<T, float> ? kernel::Element::F32 : kernel::Element::F64) {}

  [[nodiscard]] int64_t size() const { return bytes(dtype_of(element)); }
  [[nodiscard]] Stored moved(int64_t elements) const {
    return {data + elements * size(), row_stride, column_stride, element};
  }
  [[nodiscard]] Stored from(int64_t i, int64_t j = 0) const {
    return moved(i * row_stride + j * column_stride);
  }
  [[nodiscard]] Stored transposed() const { return {data, column_stride, row_stride, element}; }

  const char* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  kernel::Element element = kernel::Element::F32;
};

/// C = scale A B, in float, double or int32_t. Only C is written. If B has pairs or quads, the
/// depth counts those, is at least 16, and is contiguous in both A and B.
template <class T>
struct Product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Matrix<T> a;
  Stored b;
  Matrix<T> c;  // its rows are contiguous
  T scale = 1;
  bool accumulate = false;  // adds to C
  bool padded = false;      // each row of C may be overwritten up to a multiple of 64 bytes
  /// If not 0, B is cut into panels that lie this far apart. The last one has whole vectors.
  int64_t panel_step = 0;
};

constexpr int64_t kStreamedDepth = 64;

/// Whether it costs little but reading the rows of B from memory.
template <class T>
bool is_streamed_by_rows(const Product<T>& product) {
  constexpr int64_t kCachedBytes = 256 << 10;
  const auto& b = product.b;
  return product.rows <= kernel::kMaxTileHeight && b.column_stride == 1 &&
         product.panel_step == 0 && product.depth >= kStreamedDepth && product.columns >= 256 &&
         product.depth * product.columns * b.size() > kCachedBytes;
}

/// In floats.
struct PanelWidths {
  int64_t lanes, panel;
};
PanelWidths panel_widths();

template <class T>
void multiply(const Product<T>& product);

}  // namespace pliant::cpu
