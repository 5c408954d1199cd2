// Transcendental functions. The float32 exponential, which softmax and most activations rest on,
// is inline. The rest call glibc's vector maths where it exists, and else libm lane by lane.
#include <dlfcn.h>
#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include <numbers>

#include "jit/vector_ops.h"

namespace pliant::jit {

using llvm::Value;

void* find_maths_symbol(const std::string& name) {
  static const std::array libraries = {dlopen("libmvec.so.1", RTLD_NOW | RTLD_LOCAL),
                                       dlopen("libm.so.6", RTLD_NOW | RTLD_LOCAL),
                                       dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_LOCAL)};
  for (void* library : libraries) {
    if (void* address = library != nullptr ? dlsym(library, name.c_str()) : nullptr) return address;
  }
  return nullptr;
}

Value* VectorOps::maths(ir::PointOp op, llvm::ArrayRef<Value*> in) {
  const bool single = in[0]->getType()->getScalarType()->isFloatTy();
  if (single && op == ir::PointOp::Exp) return exp(in[0]);
  return call_library(std::string(info(op).name) + (single ? "f" : ""), in);
}

Value* VectorOps::call_library(const std::string& name, llvm::ArrayRef<Value*> in) {
  llvm::Type* element = in[0]->getType()->getScalarType();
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
    result = b_.CreateInsertElement(result, call(name, arguments), lane);
  }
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

  // Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
  constexpr double kRounder = 0x1.8p23;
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

}  // namespace pliant::jit
