// The steps of attention between its matrix products. Each runs over a tile of scores, with a row
// for each query and a column for each key.
#pragma once

#include "kernel/body.h"

namespace pliant::kernel {

/// Streams: the scores; the peak of each row, which it raises.
Body softmax_peaks(ir::DType dtype);

/// Streams: the scores; the peak of each row; its total, to which the weights before dropout are
/// added; the weights.
Body softmax_weights(ir::DType dtype, bool dropout);

/// Streams: the scores; the logsumexp of each row; the gradients of the weights; the dot product of
/// each row's result with its gradient; the weights; the gradients of the scores.
Body softmax_gradients(ir::DType dtype, bool dropout);

/// With dropout three streams come before those above: the index of the key, and two random int32
/// words for each row. These are the scalars that go with them.
using DropoutScalars = std::array<int64_t, 7>;
DropoutScalars dropout_scalars(double probability);

}  // namespace pliant::kernel
