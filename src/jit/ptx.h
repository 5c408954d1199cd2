// From a grid to the text that CUDA's driver loads.
#pragma once

#include "kernel/costs.h"
#include "kernel/grid.h"

namespace pliant::jit {

/// PTX 7.0 for sm_80, which later chips take too, with one kernel of this name. Thread-safe.
std::string compile_to_ptx(const kernel::Grid& grid, const std::string& name, kernel::Costs* costs);

}  // namespace pliant::jit
