// The steps of attention between its matrix products. Each runs over a tile of scores, with a row
// for each query and a column for each key.
#pragma once

#include "kernel/body.h"

namespace pliant::kernel {

/// Cursors: the scores; the peak of each row, which it raises.
Body softmax_peaks(ir::DType dtype);

/// Cursors: the scores; the peak of each row; its total, to which the weights are added; the
/// weights.
Body softmax_weights(ir::DType dtype);

/// Cursors: the scores; the logsumexp of each row; the gradients of the weights; the dot product of
/// each row's result with its gradient; the weights; the gradients of the scores.
Body softmax_gradients(ir::DType dtype);

}  // namespace pliant::kernel
