// NVPTX has no libm. Kernels call libclc's functions, which the build cuts out of it as bitcode.
#pragma once

#include <llvm/IR/IRBuilder.h>

namespace pliant::jit {

/// What C's function of this name gives, on scalars of float32 or float64.
llvm::Value* call_libclc(llvm::IRBuilder<>& b, const std::string& function,
                         llvm::ArrayRef<llvm::Value*> operands);

/// Defines the functions that those calls have declared.
void link_libclc(llvm::Module& module);

}  // namespace pliant::jit
