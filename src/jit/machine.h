// A processor, as LLVM and the emitters see it.
#pragma once

#include <llvm/Target/TargetMachine.h>

#include "jit/vector_ops.h"

namespace pliant::jit {

/// LLVM's back end for the triple must have been initialised.
std::unique_ptr<llvm::TargetMachine> make_machine(const std::string& triple, llvm::StringRef cpu,
                                                  llvm::StringRef features);

Target target_of(const llvm::TargetMachine& machine);

}  // namespace pliant::jit
