#pragma once

#include "plan/plan.h"

namespace pliant::plan {

/// Throws std::logic_error, naming the step, if the plan reads a register or a slot that has no
/// value, if a kernel's cursors do not fit its body, or if it could miss after a write that is not
/// undone. It does not prove that addresses are in bounds.
void verify(const Plan& plan);

}  // namespace pliant::plan
