// The two places where capture enters torch's dispatcher. The kernel above autograd is a fallback
// for every op. DispatchHook registers the one below.
#pragma once

#include "aten/torch.h"

namespace pliant::capture {

void below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

}  // namespace pliant::capture
