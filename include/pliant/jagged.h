#pragma once

#include <ATen/core/Tensor.h>

#include "pliant/export.h"

namespace pliant {

/// A batch of rows of different lengths. Row `i` is `values[offsets[i] : offsets[i + 1]]`.
///
/// Whatever works token by token is a torch op on `values`. The methods here work row by row. They
/// have gradients, and mean the same inside a compiled function and outside.
struct PLIANT_API Jagged {
  at::Tensor values;   // [tokens, ...]
  at::Tensor offsets;  // [rows + 1] of int64, from 0 to tokens and never decreasing

  [[nodiscard]] Jagged with(at::Tensor other_values) const {
    return {std::move(other_values), offsets};
  }

  /// [rows, ...]. An empty row has the sum 0 and the mean NaN.
  [[nodiscard]] at::Tensor sum() const;
  [[nodiscard]] at::Tensor mean() const;

  /// Along each row.
  [[nodiscard]] Jagged softmax() const;

  /// Gives each token the entry of `per_row`, which is [rows, ...], for its own row.
  [[nodiscard]] Jagged spread(const at::Tensor& per_row) const;
};

/// Scaled dot-product attention within each row, on values of [tokens, heads, width].
PLIANT_API Jagged attention(const Jagged& query, const Jagged& key, const Jagged& value,
                            bool is_causal = false);

}  // namespace pliant
