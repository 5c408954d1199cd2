#include "jit/vector_ops.h"

namespace pliant::jit {

using ir::DType;
using ir::PointOp;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

namespace {

llvm::Type* shaped_like(Value* value, llvm::Type* element) {
  return value->getType()->getWithNewType(element);
}
Value* integer_like(Value* value, int64_t number) {
  return llvm::ConstantInt::get(value->getType(), number, true);
}

}  // namespace

llvm::Type* VectorOps::memory_type(DType dtype) const {
  if (dtype == DType::F32) return b_.getFloatTy();
  if (dtype == DType::F64) return b_.getDoubleTy();
  return b_.getIntNTy(8 * bytes(dtype));
}

Value* VectorOps::from_memory(Value* value, DType dtype) {
  llvm::Type* single = shaped_like(value, b_.getFloatTy());
  switch (dtype) {
    case DType::Bool: return b_.CreateIsNotNull(value);
    case DType::F16:
      return b_.CreateFPExt(b_.CreateBitCast(value, shaped_like(value, b_.getHalfTy())), single);
    case DType::BF16:
      return b_.CreateBitCast(
          b_.CreateShl(b_.CreateZExt(value, shaped_like(value, b_.getInt32Ty())), 16), single);
    default: return value;
  }
}

Value* VectorOps::to_memory(Value* value, DType dtype) {
  llvm::Type* stored = shaped_like(value, memory_type(dtype));
  switch (dtype) {
    case DType::Bool: return b_.CreateZExt(value, stored);
    case DType::F16:
      return b_.CreateBitCast(b_.CreateFPTrunc(value, shaped_like(value, b_.getHalfTy())), stored);
    case DType::BF16:
      return b_.CreateTrunc(
          b_.CreateLShr(b_.CreateBitCast(value, shaped_like(value, b_.getInt32Ty())), 16), stored);
    default: return value;
  }
}

Value* VectorOps::cast(Value* value, DType from, DType to) {
  if (to == DType::Bool) {
    if (!is_float(from)) return b_.CreateIsNotNull(value);
    return b_.CreateFCmpUNE(value, llvm::Constant::getNullValue(value->getType()));
  }
  llvm::Type* type = shaped_like(value, memory_type(math_type(to)));
  if (!is_float(to)) {
    if (!is_float(from)) return b_.CreateIntCast(value, type, is_signed_integer(from));
    // As C++ compiles it: through a type that the processor converts to, and wrapping from there.
    const bool wide = to == DType::I64 || to == DType::U8;
    Value* whole =
        b_.CreateFreeze(b_.CreateFPToSI(value, shaped_like(value, b_.getIntNTy(wide ? 64 : 32))));
    return b_.CreateTrunc(whole, type);
  }
  if (is_float(from)) {
    value = b_.CreateFPCast(value, type);
  } else {
    value = is_signed_integer(from) ? b_.CreateSIToFP(value, type) : b_.CreateUIToFP(value, type);
  }
  if (to == DType::F16) return from_memory(to_memory(value, to), to);
  if (to != DType::BF16) return value;
  // To the nearest, ties to even.
  Value* bits = b_.CreateBitCast(value, shaped_like(value, b_.getInt32Ty()));
  Value* bias = b_.CreateAdd(b_.CreateAnd(b_.CreateLShr(bits, 16), 1), integer_like(bits, 0x7fff));
  Value* rounded = b_.CreateBitCast(b_.CreateAnd(b_.CreateAdd(bits, bias), 0xffff0000), type);
  return b_.CreateSelect(b_.CreateFCmpUNO(value, value), llvm::ConstantFP::getNaN(type), rounded);
}

Value* VectorOps::fma(Value* a, Value* b, Value* c) {
  if (!target_.has_fma) return b_.CreateFAdd(b_.CreateFMul(a, b), c);
  return b_.CreateIntrinsic(Intrinsic::fma, {a->getType()}, {a, b, c});
}

Value* VectorOps::float_op(PointOp op, llvm::ArrayRef<Value*> in) {
  Value* a = in.front();
  Value* b = in.back();
  const auto unless_nan = [&](Value* second_wins) {
    return b_.CreateSelect(b_.CreateFCmpUNO(b, b), b, b_.CreateSelect(second_wins, b, a));
  };
  switch (op) {
    case PointOp::Neg: return b_.CreateFNeg(a);
    case PointOp::Abs: return b_.CreateUnaryIntrinsic(Intrinsic::fabs, a);
    case PointOp::Add: return b_.CreateFAdd(a, b);
    case PointOp::Sub: return b_.CreateFSub(a, b);
    case PointOp::Mul: return b_.CreateFMul(a, b);
    case PointOp::Div: return b_.CreateFDiv(a, b);
    case PointOp::Rem: return remainder(a, b);
    case PointOp::Min: return unless_nan(b_.CreateFCmpOLT(b, a));
    case PointOp::Max: return unless_nan(b_.CreateFCmpOGT(b, a));
    case PointOp::Eq: return b_.CreateFCmpOEQ(a, b);
    case PointOp::Ne: return b_.CreateFCmpUNE(a, b);
    case PointOp::Lt: return b_.CreateFCmpOLT(a, b);
    case PointOp::Le: return b_.CreateFCmpOLE(a, b);
    case PointOp::Floor: return b_.CreateUnaryIntrinsic(Intrinsic::floor, a);
    case PointOp::Ceil: return b_.CreateUnaryIntrinsic(Intrinsic::ceil, a);
    case PointOp::Trunc: return b_.CreateUnaryIntrinsic(Intrinsic::trunc, a);
    case PointOp::Round: return b_.CreateUnaryIntrinsic(Intrinsic::nearbyint, a);
    case PointOp::Sqrt: return b_.CreateUnaryIntrinsic(Intrinsic::sqrt, a);
    case PointOp::CopySign: return b_.CreateBinaryIntrinsic(Intrinsic::copysign, a, b);
    case PointOp::Fma: return fma(in[0], in[1], in[2]);
    default: return maths(op, in);
  }
}

Value* VectorOps::divide(PointOp op, bool is_signed, Value* a, Value* b) {
  // The processor traps on a divisor of 0, and on -1 under the lowest integer.
  Value* negates = is_signed ? b_.CreateICmpEQ(b, integer_like(b, -1)) : b_.CreateIsNull(b);
  Value* safe = b_.CreateSelect(b_.CreateOr(b_.CreateIsNull(b), negates), integer_like(b, 1), b);
  if (op == PointOp::Rem) return is_signed ? b_.CreateSRem(a, safe) : b_.CreateURem(a, safe);
  return is_signed ? b_.CreateSelect(negates, b_.CreateNeg(a), b_.CreateSDiv(a, safe))
                   : b_.CreateUDiv(a, safe);
}

Value* VectorOps::integer_op(PointOp op, bool is_signed, llvm::ArrayRef<Value*> in) {
  Value* a = in.front();
  Value* b = in.back();
  const auto shifted = [&](Value* result, Value* saturated) {
    return b_.CreateSelect(
        b_.CreateICmpULT(b, integer_like(b, a->getType()->getScalarSizeInBits())), result,
        saturated);
  };
  switch (op) {
    case PointOp::Neg: return b_.CreateNeg(a);
    case PointOp::Abs:
      return is_signed ? b_.CreateBinaryIntrinsic(Intrinsic::abs, a, b_.getFalse()) : a;
    case PointOp::Add:
      return a->getType()->isIntOrIntVectorTy(1) ? b_.CreateOr(a, b) : b_.CreateAdd(a, b);
    case PointOp::Sub: return b_.CreateSub(a, b);
    case PointOp::Mul: return b_.CreateMul(a, b);
    case PointOp::Div:
    case PointOp::Rem: return divide(op, is_signed, a, b);
    case PointOp::Min:
      return b_.CreateBinaryIntrinsic(is_signed ? Intrinsic::smin : Intrinsic::umin, a, b);
    case PointOp::Max:
      return b_.CreateBinaryIntrinsic(is_signed ? Intrinsic::smax : Intrinsic::umax, a, b);
    case PointOp::Not: return b_.CreateNot(a);
    case PointOp::And: return b_.CreateAnd(a, b);
    case PointOp::Or: return b_.CreateOr(a, b);
    case PointOp::Xor: return b_.CreateXor(a, b);
    case PointOp::Shl: return shifted(b_.CreateShl(a, b), integer_like(a, 0));
    case PointOp::Shr:
      if (!is_signed) return shifted(b_.CreateLShr(a, b), integer_like(a, 0));
      return shifted(b_.CreateAShr(a, b),
                     b_.CreateAShr(a, a->getType()->getScalarSizeInBits() - 1));
    case PointOp::Eq: return b_.CreateICmpEQ(a, b);
    case PointOp::Ne: return b_.CreateICmpNE(a, b);
    case PointOp::Lt: return is_signed ? b_.CreateICmpSLT(a, b) : b_.CreateICmpULT(a, b);
    case PointOp::Le: return is_signed ? b_.CreateICmpSLE(a, b) : b_.CreateICmpULE(a, b);
    default: throw std::logic_error(std::string(info(op).name) + " is not defined on integers");
  }
}

Value* VectorOps::apply(PointOp op, DType from, DType to, llvm::ArrayRef<Value*> in) {
  if (op == PointOp::Copy) return in[0];
  if (op == PointOp::Cast) return cast(in[0], from, to);
  if (op == PointOp::Select) return b_.CreateSelect(in[0], in[1], in[2]);
  return is_float(from) ? float_op(op, in) : integer_op(op, is_signed_integer(from), in);
}

}  // namespace pliant::jit
