#pragma once

#include "jit/vector_ops.h"
#include "kernel/tile.h"

namespace pliant::jit {

/// Adds a kernel::TileFunction to the module.
void emit(llvm::Module& module, const std::string& name, const kernel::Tile& tile,
          const Target& target);

}  // namespace pliant::jit
