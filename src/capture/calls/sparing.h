// A capture needs the values of its examples only where the program looks at them. So large results
// are not computed. If the program then looks at one, the capture starts again and computes them.
// A backward is traced on gradients that mean nothing in any case.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// What stands for the product of two examples, or nothing if that is to be computed.
std::optional<at::Tensor> spare_product(Recorder& recorder, const at::Tensor& left,
                                        const at::Tensor& right, at::ScalarType type);

/// As calling the op on these examples, if it is pointwise and can be spared. Returns whether it
/// was.
bool spare_pointwise(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack);

}  // namespace pliant::capture
