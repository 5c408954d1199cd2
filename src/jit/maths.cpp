// Transcendental functions. Those that softmax and most activations rest on are inline in float32:
// exp, erf, tanh and log. The rest call glibc's vector maths where it exists, and else libm or
// libclc lane by lane. Coefficients that are not a series are minimax fits of the result's error.
#include <dlfcn.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include <cmath>
#include <numbers>

#include "jit/libclc.h"
#include "jit/vector_ops.h"

namespace pliant::jit {

using llvm::Value;

namespace {

// Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
constexpr double kRounder = 0x1.8p23;

Value* real_like(Value* x, double value) { return llvm::ConstantFP::get(x->getType(), value); }

}  // namespace

void* find_maths_symbol(const std::string& name) {
  static const std::array libraries = {dlopen("libmvec.so.1", RTLD_NOW | RTLD_LOCAL),
                                       dlopen("libm.so.6", RTLD_NOW | RTLD_LOCAL),
                                       dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_LOCAL)};
  for (void* library : libraries) {
    if (void* address = library != nullptr ? dlsym(library, name.c_str()) : nullptr) return address;
  }
  return nullptr;
}

/// In float64 no square overflows or vanishes. An infinity wins over a NaN.
Value* VectorOps::hypot(Value* x, Value* y) {
  llvm::Type* wide = x->getType()->getWithNewType(b_.getDoubleTy());
  Value* infinity = llvm::ConstantFP::getInfinity(wide);
  std::array<Value*, 2> squares = {b_.CreateFPExt(x, wide), b_.CreateFPExt(y, wide)};
  for (Value*& square : squares) square = b_.CreateFMul(square, square);
  Value* is_infinite =
      b_.CreateOr(b_.CreateFCmpOEQ(squares[0], infinity), b_.CreateFCmpOEQ(squares[1], infinity));
  Value* total = b_.CreateSelect(is_infinite, infinity, b_.CreateFAdd(squares[0], squares[1]));
  return b_.CreateFPTrunc(b_.CreateUnaryIntrinsic(llvm::Intrinsic::sqrt, total), x->getType());
}

Value* VectorOps::maths(ir::PointOp op, llvm::ArrayRef<Value*> in) {
  const bool single = in[0]->getType()->getScalarType()->isFloatTy();
  if (single && op == ir::PointOp::Exp) return exp(in[0]);
  if (single && op == ir::PointOp::Erf) return erf(in[0]);
  if (single && op == ir::PointOp::Tanh) return tanh(in[0]);
  if (single && op == ir::PointOp::Log) return log(in[0]);
  if (single && op == ir::PointOp::Hypot && !target_.has_libclc) return hypot(in[0], in[1]);
  return call_library(std::string(info(op).name), in);
}

Value* VectorOps::call_library(const std::string& function, llvm::ArrayRef<Value*> in) {
  llvm::Type* element = in[0]->getType()->getScalarType();
  const std::string name = function + (element->isFloatTy() ? "f" : "");
  const auto call = [&](const std::string& symbol, llvm::ArrayRef<Value*> arguments) {
    llvm::Type* type = arguments[0]->getType();
    auto* signature = llvm::FunctionType::get(type, std::vector(arguments.size(), type), false);
    return b_.CreateCall(b_.GetInsertBlock()->getModule()->getOrInsertFunction(symbol, signature),
                         arguments);
  };
  const unsigned width = target_.vector_bits / element->getScalarSizeInBits();
  const std::string vector_name = std::string("_ZGV") + target_.libmvec_isa + "N" +
                                  std::to_string(width) + std::string(in.size(), 'v') + "_" + name;
  if (target_.libmvec_isa != 0 && find_maths_symbol(vector_name) != nullptr) {
    std::vector<Value*> pieces;
    for (unsigned first = 0; first < lanes_; first += width) {
      std::vector<Value*> arguments;
      for (Value* x : in)
        arguments.push_back(b_.CreateShuffleVector(x, llvm::createSequentialMask(first, width, 0)));
      pieces.push_back(call(vector_name, arguments));
    }
    return pieces.size() == 1 ? pieces[0] : llvm::concatenateVectors(b_, pieces);
  }
  Value* result = llvm::PoisonValue::get(in[0]->getType());
  for (unsigned lane = 0; lane < lanes_; ++lane) {
    std::vector<Value*> arguments;
    for (Value* x : in) arguments.push_back(b_.CreateExtractElement(x, lane));
    Value* one = target_.has_libclc ? call_libclc(b_, function, arguments) : call(name, arguments);
    result = b_.CreateInsertElement(result, one, lane);
  }
  return result;
}

// In float64 the quotient of two float32 has the right whole part if that is under 2^28, and the
// rest is then exact. Any other vector goes to the C library, one lane at a time.
Value* VectorOps::remainder(Value* a, Value* b) {
  if (target_.has_libclc) return call_library("fmod", {a, b});
  if (a->getType() != vector_of(b_.getFloatTy())) return b_.CreateFRem(a, b);
  llvm::Type* wide = vector_of(b_.getDoubleTy());
  const auto is_under = [&](Value* x, double limit) {
    return b_.CreateFCmpOLT(b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x),
                            llvm::ConstantFP::get(wide, limit));
  };
  Value* x = b_.CreateFPExt(a, wide);
  Value* y = b_.CreateFPExt(b, wide);
  Value* quotient = b_.CreateUnaryIntrinsic(llvm::Intrinsic::trunc, b_.CreateFDiv(x, y));
  Value* rest = b_.CreateFPTrunc(b_.CreateFSub(x, b_.CreateFMul(quotient, y)), a->getType());
  Value* quick = b_.CreateCopySign(rest, a);

  llvm::BasicBlock* before = b_.GetInsertBlock();
  llvm::BasicBlock* rare = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
  llvm::BasicBlock* after = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
  b_.CreateCondBr(
      b_.CreateAndReduce(b_.CreateAnd(is_under(quotient, 0x1p28), is_under(y, INFINITY))), after,
      rare);
  b_.SetInsertPoint(rare);
  Value* slow = b_.CreateFRem(a, b);
  b_.CreateBr(after);
  b_.SetInsertPoint(after);
  llvm::PHINode* result = b_.CreatePHI(a->getType(), 2);
  result->addIncoming(quick, before);
  result->addIncoming(slow, rare);
  return result;
}

Value* VectorOps::polynomial(Value* x, std::initializer_list<double> highest_first) {
  Value* total = nullptr;
  for (const double coefficient : highest_first) {
    Value* term = llvm::ConstantFP::get(x->getType(), coefficient);
    total = total == nullptr ? term : fma(total, x, term);
  }
  return total;
}

// exp(x) = 2^n exp(r), with |r| <= ln(2) / 2, where seven terms of the series are within 1 ulp.
Value* VectorOps::exp(Value* x) {
  llvm::Type* type = x->getType();
  const auto real = [&](double value) { return llvm::ConstantFP::get(type, value); };
  // Underflow is slow on many processors, and masked attention scores ask for it all the time.
  Value* vanishes = b_.CreateFCmpOLT(x, real(-104));
  x = b_.CreateSelect(vanishes, real(0),
                      b_.CreateSelect(b_.CreateFCmpOGT(x, real(89)), real(89), x));

  constexpr double kLn2High = 0x1.62e4p-1;  // its product with n is exact
  Value* shifted = fma(x, real(std::numbers::log2e), real(kRounder));
  Value* n = b_.CreateFSub(shifted, real(kRounder));
  Value* r = fma(n, real(kLn2High - std::numbers::ln2), fma(n, real(-kLn2High), x));
  Value* series = polynomial(r, {1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1});

  // 2^n in two factors, so that overflow and gradual underflow come out right.
  llvm::Type* integers = vector_of(b_.getInt32Ty());
  Value* power =
      b_.CreateSub(b_.CreateBitCast(shifted, integers), b_.CreateBitCast(real(kRounder), integers));
  Value* half = b_.CreateAShr(power, 1);
  const auto two_to = [&](Value* k) {
    return b_.CreateBitCast(
        b_.CreateShl(b_.CreateAdd(k, llvm::ConstantInt::get(integers, 127)), 23), type);
  };
  Value* result =
      b_.CreateFMul(b_.CreateFMul(series, two_to(half)), two_to(b_.CreateSub(power, half)));
  return b_.CreateSelect(vanishes, real(0), result);
}

// 2^x within 2 ulp, where that is a normal number.
Value* VectorOps::moderate_exp2(Value* x) {
  Value* shifted = b_.CreateFAdd(x, real_like(x, kRounder));
  Value* r = b_.CreateFSub(x, b_.CreateFSub(shifted, real_like(x, kRounder)));
  Value* power = polynomial(
      r, {0.00135213637, 0.00968547072, 0.0555008389, 0.240219131, 0.693147242, 1.00000012});
  llvm::Type* integers = vector_of(b_.getInt32Ty());
  Value* exponent = b_.CreateShl(b_.CreateBitCast(shifted, integers), 23);
  return b_.CreateBitCast(b_.CreateAdd(b_.CreateBitCast(power, integers), exponent), x->getType());
}

// Under 1, an odd polynomial. From there 1 - erfc, whose fourth root is close to a polynomial, and
// which is too small to matter from 4 on.
Value* VectorOps::erf(Value* x) {
  Value* one = real_like(x, 1);
  Value* size = b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  Value* near = fma(x,
                    polynomial(b_.CreateFMul(x, x), {-0.000563121634, 0.00491748378, -0.0267112274,
                                                     0.112801753, -0.37612325, 0.128379121}),
                    x);
  Value* limit = real_like(x, 4);
  Value* past = b_.CreateFSub(b_.CreateSelect(b_.CreateFCmpOLT(size, limit), size, limit), one);
  Value* root = polynomial(past, {-0.000192362088, 0.00202058768, -0.00658195792, -0.00283782301,
                                  0.0504384972, 0.00439583696, -0.415490419, 0.629769564});
  root = b_.CreateFMul(root, root);
  Value* far = fma(b_.CreateFNeg(root), root, one);
  return b_.CreateSelect(b_.CreateFCmpOGE(size, one),
                         b_.CreateBinaryIntrinsic(llvm::Intrinsic::copysign, far, x), near);
}

// Under 0.875, an odd polynomial. From there 1 - 2 / (e^2x + 1), which rounds to 1 from 10 on.
Value* VectorOps::tanh(Value* x) {
  Value* one = real_like(x, 1);
  Value* size = b_.CreateUnaryIntrinsic(llvm::Intrinsic::fabs, x);
  Value* square = b_.CreateFMul(x, x);
  Value* near = fma(b_.CreateFMul(square, size),
                    polynomial(square, {0.00137052732, -0.00700216508, 0.0210161451, -0.0537612103,
                                        0.133309677, -0.333332419}),
                    size);
  Value* limit = real_like(x, 10);
  Value* held = b_.CreateSelect(b_.CreateFCmpOLT(size, limit), size, limit);
  Value* power = moderate_exp2(b_.CreateFMul(held, real_like(x, 2 * std::numbers::log2e)));
  Value* far = b_.CreateFSub(one, b_.CreateFDiv(real_like(x, 2), b_.CreateFAdd(power, one)));
  return b_.CreateBinaryIntrinsic(
      llvm::Intrinsic::copysign,
      b_.CreateSelect(b_.CreateFCmpOGE(size, real_like(x, 0.875)), far, near), x);
}

// log(x) = n ln(2) + log(1 + f), with 1 + f between the square roots of 1/2 and 2.
Value* VectorOps::log(Value* x) {
  const auto real = [&](double value) { return real_like(x, value); };
  llvm::Type* integers = vector_of(b_.getInt32Ty());
  Value* subnormal = b_.CreateFCmpOLT(x, real(0x1p-126));
  Value* bits =
      b_.CreateBitCast(b_.CreateSelect(subnormal, b_.CreateFMul(x, real(0x1p23)), x), integers);
  Value* exponent = b_.CreateAShr(
      b_.CreateSub(bits, b_.CreateBitCast(real(std::numbers::sqrt2 / 2), integers)), 23);
  Value* f = b_.CreateFSub(
      b_.CreateBitCast(b_.CreateSub(bits, b_.CreateShl(exponent, 23)), x->getType()), real(1));
  Value* curve = polynomial(f, {0.0873943046, -0.143093601, 0.149169251, -0.165701091, 0.199621513,
                                -0.250017822, 0.333339483, -0.499999911});

  // f is finite whatever x is, so a special result can come in through n, beside the polynomial.
  Value* low = b_.CreateSelect(b_.CreateFCmpOEQ(x, real(0)), real(-INFINITY), real(-23));
  Value* high = b_.CreateSelect(b_.CreateFCmpOEQ(x, real(INFINITY)), x, real(0));
  Value* undefined = b_.CreateSExt(b_.CreateFCmpULT(x, real(0)), integers);  // all ones are a NaN
  Value* offset =
      b_.CreateOr(b_.CreateBitCast(b_.CreateSelect(subnormal, low, high), integers), undefined);
  Value* n = b_.CreateFAdd(b_.CreateSIToFP(exponent, x->getType()),
                           b_.CreateBitCast(offset, x->getType()));
  return fma(n, real(std::numbers::ln2), fma(b_.CreateFMul(f, f), curve, f));
}

}  // namespace pliant::jit
