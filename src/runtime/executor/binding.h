// Receives a tensor from outside a plan: gives the symbols that it declares their values, and
// verifies the rest.
#pragma once

#include "aten/torch.h"
#include "plan/plan.h"

namespace pliant::runtime {

enum class Fit : uint8_t { Yes, WrongType, WrongSize, WrongLayout };

[[nodiscard]] Fit bind(const plan::Binding& binding, const at::Tensor& tensor, int64_t* registers);

}  // namespace pliant::runtime
