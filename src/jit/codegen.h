// What the compilers for the CPU and the GPU share: from a finished module to its code.
#pragma once

#include <llvm/IR/Module.h>
#include <llvm/Target/TargetMachine.h>

#include "kernel/costs.h"

namespace pliant::jit {

/// An empty module for this machine.
std::unique_ptr<llvm::Module> new_module(llvm::LLVMContext& context,
                                         const llvm::TargetMachine& machine);

/// An object file or assembly, from the disk cache if it is there. One thread may use a machine at
/// a time.
std::string generate_code(llvm::TargetMachine& machine, llvm::Module& module,
                          llvm::CodeGenFileType type, kernel::Costs* costs);

}  // namespace pliant::jit
