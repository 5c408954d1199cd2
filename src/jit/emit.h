#pragma once

#include "jit/vector_ops.h"
#include "kernel/body.h"

namespace pliant::jit {

/// Adds a kernel::Function to the module. It is written as it should run, with explicit vectors,
/// hoisted invariants and a masked tail, so LLVM has only instructions to select.
void emit(llvm::Module& module, const std::string& name, const kernel::Body& body,
          kernel::Variant variant, const Target& target);

}  // namespace pliant::jit
