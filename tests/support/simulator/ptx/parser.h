#pragma once

#include <string_view>
#include <vector>

#include "support/simulator/ptx/program.h"

namespace pliant::simulator::ptx {

/// The kernels of a module of PTX 7.0 for sm_80. Throws a `Fault` at anything that it does not
/// know. Whether a register's type suits an instruction is mostly left for ptxas to judge.
std::vector<Kernel> parse(std::string_view text);

}  // namespace pliant::simulator::ptx
