// Convolution and pooling on raw memory. Pixels are in the lanes of the vectors, so a weight is
// only ever broadcast, and is read where it lies.
#pragma once

#include <optional>

#include "backend/cpu/gemm.h"
#include "backend/cpu/patch.h"
#include "backend/cpu/windows.h"

namespace pliant::cpu {

struct Convolution {
  Images in, out;  // neither is empty, and `out` is contiguous
  Window window;
  int64_t groups;
  Matrix<float> weight;   // a contiguous row of channels and taps for each channel of `out`
  bool has_taps_outside;  // in such a row, as it has if the weight is channels-last
  std::optional<ir::PointOp> pools;  // in place of a weight
  const Finish& finish;              // a row of a patch is a channel. It may be empty.

  /// Passes on some channels of consecutive pixels, which are counted through all images.
  void pass_on(int64_t channel, int64_t channels, int64_t first, int64_t count) const;
};

void convolve(const Convolution& convolution);

/// A cut of some columns and rows of work into tasks, of which threads take the next when free.
struct Tasks {
  static constexpr int64_t kRowUnit = 2;  // of a product, whose tiles have an even height

  /// A task has at most `most` columns, and prepares them for all of its rows. That costs as much
  /// as `setup` rows, and starting on a row as much as `start` columns.
  Tasks(int64_t columns, int64_t most, int64_t rows, int64_t row_unit, int64_t threads,
        int64_t setup, int64_t start);

  /// Calls `task(first column, columns, first row, rows)`.
  void run(const std::function<void(int64_t, int64_t, int64_t, int64_t)>& task) const;

  int64_t columns, rows, threads;
  int64_t width = 0, height = 0;  // of a task
};

}  // namespace pliant::cpu
