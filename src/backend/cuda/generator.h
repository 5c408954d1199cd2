#pragma once

#include "aten/torch.h"

namespace pliant::cuda {

/// From now on, a thread's draws from a GPU's default generator go to its journal, if it has one.
void journal_draws();
void draw(c10::Device device, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
          Stack* stack);

}  // namespace pliant::cuda
