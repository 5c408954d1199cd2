#pragma once

#include <llvm/IR/Module.h>

#include "kernel/grid.h"

namespace pliant::jit {

/// Adds a kernel for NVPTX to the module. It calls libclc for the maths that is not inline.
void emit(llvm::Module& module, const std::string& name, const kernel::Grid& grid);

}  // namespace pliant::jit
