#pragma once

#include "aten/torch.h"

namespace pliant::cpu {

/// From now on, a thread's draws from the default CPU generator go to its journal, if it has one.
void journal_draws();
void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

}  // namespace pliant::cpu
