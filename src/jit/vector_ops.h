// The point ops on LLVM vectors. In registers a bool is an i1, and a half-precision value is a
// float32 that has been rounded.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/scalar_ops.h"

namespace pliant::jit {

struct Target {
  unsigned vector_bits = 128;
  char libmvec_isa = 0;  // the letter that glibc's vector maths uses for this width, or 0 if none
  bool has_fma = false;
  int vector_registers = 16;
  bool has_libclc = false;      // in place of libm
  bool is_x86 = false;          // and the vectors are its own, so its intrinsics take them
  bool has_bf16_pairs = false;  // see kernel::Registers
  bool has_int8_quads = false;
};

/// The address of a function of the C maths libraries, or null.
void* find_maths_symbol(const std::string& name);

class VectorOps {
 public:
  VectorOps(llvm::IRBuilder<>& builder, const Target& target, unsigned lanes)
      : b_(builder), target_(target), lanes_(lanes) {}

  [[nodiscard]] llvm::Type* memory_type(ir::DType dtype) const;
  [[nodiscard]] llvm::VectorType* vector_of(llvm::Type* element) const {
    return llvm::FixedVectorType::get(element, lanes_);
  }

  // These three take scalars as well as vectors.
  llvm::Value* from_memory(llvm::Value* value, ir::DType dtype);
  llvm::Value* to_memory(llvm::Value* value, ir::DType dtype);
  /// `from` is the type of the last operand.
  llvm::Value* apply(ir::PointOp op, ir::DType from, ir::DType to, llvm::ArrayRef<llvm::Value*> in);

 private:
  llvm::Value* cast(llvm::Value* value, ir::DType from, ir::DType to);
  llvm::Value* float_op(ir::PointOp op, llvm::ArrayRef<llvm::Value*> in);
  llvm::Value* integer_op(ir::PointOp op, bool is_signed, llvm::ArrayRef<llvm::Value*> in);
  llvm::Value* divide(ir::PointOp op, bool is_signed, llvm::Value* a, llvm::Value* b);
  llvm::Value* fma(llvm::Value* a, llvm::Value* b, llvm::Value* c);

  // In maths.cpp.
  llvm::Value* maths(ir::PointOp op, llvm::ArrayRef<llvm::Value*> in);
  llvm::Value* call_library(const std::string& function, llvm::ArrayRef<llvm::Value*> in);
  llvm::Value* polynomial(llvm::Value* x, std::initializer_list<double> highest_first);
  llvm::Value* exp(llvm::Value* x);
  llvm::Value* moderate_exp2(llvm::Value* x);
  llvm::Value* erf(llvm::Value* x);
  llvm::Value* tanh(llvm::Value* x);
  llvm::Value* log(llvm::Value* x);
  llvm::Value* hypot(llvm::Value* x, llvm::Value* y);
  llvm::Value* remainder(llvm::Value* a, llvm::Value* b);

  llvm::IRBuilder<>& b_;
  Target target_;
  unsigned lanes_;
};

}  // namespace pliant::jit
