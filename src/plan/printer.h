#pragma once

#include "plan/plan.h"

namespace pliant::plan {

/// All that a plan does, in order. `$2` is a slot, `r7` a register, and `r7!` one that gets its
/// value there.
std::string to_string(const Plan& plan);

}  // namespace pliant::plan
