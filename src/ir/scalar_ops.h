// Element types, and the operations on single elements that maps and reductions apply.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace pliant::ir {

// clang-format off
enum class DType : uint8_t {
  Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64,
  // Opaque: kernels only move these, and everything else is a library call.
  U16, U32, U64, F8E4M3, F8E5M2, C32, C64, C128,
};
// clang-format on

constexpr std::string_view name(DType dtype) {
  constexpr std::array kNames = {"bool", "u8",     "i8",     "i16", "i32", "i64",
                                 "f16",  "bf16",   "f32",    "f64", "u16", "u32",
                                 "u64",  "f8e4m3", "f8e5m2", "c32", "c64", "c128"};
  return kNames[static_cast<size_t>(dtype)];
}

constexpr int bytes(DType dtype) {
  constexpr std::array kBytes = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 2, 4, 8, 1, 1, 4, 8, 16};
  return kBytes[static_cast<size_t>(dtype)];
}

constexpr bool is_opaque(DType dtype) { return dtype > DType::F64; }
constexpr bool is_float(DType dtype) { return dtype >= DType::F16 && dtype <= DType::F64; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::I8 && dtype <= DType::I64; }

/// Half-precision values are only stored, moved and cast. Arithmetic on them is done in float32.
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr DType math_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

enum class Signature : uint8_t {
  Move,        // any types: copy, cast and select
  Arithmetic,  // operands and result of one type
  Bitwise,     // as Arithmetic, but no floats
  Rounding,    // as Arithmetic, but only floats
  Maths,       // as Rounding; costly, and named after the C function that it computes
  Compare,     // operands of one type, and a bool result
};

// On integers `div` and `rem` truncate, and are harmless for a zero divisor, which a check reports.
// `min` and `max` spread NaN, and keep the first operand on a tie. A shift by too much saturates.
// clang-format off
#define PLIANT_POINT_OPS(X) \
  X(Copy, copy, 1, Move) X(Cast, cast, 1, Move) X(Select, select, 3, Move) \
  X(Neg, neg, 1, Arithmetic) X(Abs, abs, 1, Arithmetic) X(Add, add, 2, Arithmetic) \
  X(Sub, sub, 2, Arithmetic) X(Mul, mul, 2, Arithmetic) X(Div, div, 2, Arithmetic) \
  X(Rem, rem, 2, Arithmetic) X(Min, min, 2, Arithmetic) X(Max, max, 2, Arithmetic) \
  X(Not, not, 1, Bitwise) X(And, and, 2, Bitwise) X(Or, or, 2, Bitwise) \
  X(Xor, xor, 2, Bitwise) X(Shl, shl, 2, Bitwise) X(Shr, shr, 2, Bitwise) \
  X(Eq, eq, 2, Compare) X(Ne, ne, 2, Compare) X(Lt, lt, 2, Compare) \
  X(Le, le, 2, Compare) X(Floor, floor, 1, Rounding) X(Ceil, ceil, 1, Rounding) \
  X(Trunc, trunc, 1, Rounding) X(Round, round, 1, Rounding) X(Sqrt, sqrt, 1, Rounding) \
  X(CopySign, copysign, 2, Rounding) X(Fma, fma, 3, Rounding) X(Exp, exp, 1, Maths) \
  X(Exp2, exp2, 1, Maths) X(Expm1, expm1, 1, Maths) X(Log, log, 1, Maths) \
  X(Log2, log2, 1, Maths) X(Log10, log10, 1, Maths) X(Log1p, log1p, 1, Maths) \
  X(Sin, sin, 1, Maths) X(Cos, cos, 1, Maths) X(Tan, tan, 1, Maths) \
  X(Asin, asin, 1, Maths) X(Acos, acos, 1, Maths) X(Atan, atan, 1, Maths) \
  X(Sinh, sinh, 1, Maths) X(Cosh, cosh, 1, Maths) X(Tanh, tanh, 1, Maths) \
  X(Asinh, asinh, 1, Maths) X(Acosh, acosh, 1, Maths) X(Atanh, atanh, 1, Maths) \
  X(Erf, erf, 1, Maths) X(Erfc, erfc, 1, Maths) X(Pow, pow, 2, Maths) \
  X(Atan2, atan2, 2, Maths) X(Hypot, hypot, 2, Maths)
// clang-format on

enum class PointOp : uint8_t {
#define PLIANT_ENUMERATE(op, name, arity, signature) op,
  PLIANT_POINT_OPS(PLIANT_ENUMERATE)
#undef PLIANT_ENUMERATE
};

struct PointOpInfo {
  std::string_view name;
  size_t arity;
  Signature signature;
};

constexpr PointOpInfo info(PointOp op) {
  constexpr std::array kTable = {
#define PLIANT_DESCRIBE(op, name, arity, signature) PointOpInfo{#name, arity, Signature::signature},
      PLIANT_POINT_OPS(PLIANT_DESCRIBE)
#undef PLIANT_DESCRIBE
  };
  return kTable[static_cast<size_t>(op)];
}

/// Reductions combine with Add, Mul, Min or Max, in one of these types.
constexpr bool is_accumulator(DType dtype) { return bytes(dtype) >= 4 && !is_opaque(dtype); }

}  // namespace pliant::ir
