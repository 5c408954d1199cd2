// Winograd's F(2x2, 3x3), which takes 16 products for 4 pixels in place of 36. The filters are
// transformed in cache on every call. Larger tiles would be less exact than eager is.
#pragma once

#include "backend/cpu/convolution_blocks.h"

namespace pliant::cpu {

bool suits_winograd(const Convolution& convolution);

/// Returns false if a result is not finite. The transforms would turn an infinity into NaN, so all
/// must then be done again by another method.
bool convolve_by_winograd(const Convolution& convolution);

}  // namespace pliant::cpu
