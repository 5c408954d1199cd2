#pragma once

#include <cstdint>
#include <functional>

namespace pliant::cpu {

/// Some rows and columns of a result. The leading dimensions of a matrix product are all rows. A
/// convolution has a sheet for each image, a row for each channel, and a column for each pixel.
struct Patch {
  int64_t row, rows, column, columns;
  int64_t sheet = 0;
};

/// Receives each patch from the thread that has made it, while it is in cache.
using Finish = std::function<void(const Patch&)>;

}  // namespace pliant::cpu
