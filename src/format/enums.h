// The enums of the IR that the schema repeats. They are stored by number, so these may not drift.
#pragma once

#include "format/model.h"

namespace pliant::format {

template <class Wire, class Own>
consteval bool is_numbered_as(std::initializer_list<Own> in_schema_order) {
  int next = 0;
  for (const Own value : in_schema_order) {
    if (static_cast<int>(value) != next++) return false;
  }
  return next == static_cast<int>(Wire::MAX) + 1;
}

consteval bool enums_agree() {
  bool agree = true;
#define PLIANT_COMPARE(op, name, arity, signature) \
  agree &= static_cast<int>(ir::PointOp::op) == static_cast<int>(wire::PointOp::op);
  PLIANT_POINT_OPS(PLIANT_COMPARE)
#undef PLIANT_COMPARE
  {
    using enum ir::DType;
    agree &= is_numbered_as<wire::DType>({Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, U16,
                                          U32, U64, F8E4M3, F8E5M2, C32, C64, C128});
  }
  {
    using enum shape::Kind;
    // clang-format off
    agree &= is_numbered_as<wire::TermKind>({
        Constant, Symbol, Sum, Product, FloorDiv, Mod, Min, Max, Broadcast, Select,
        IsZero, NonNegative, Not, And, Or, FloatEqual, FloatLess, FloatLessEqual,
        ToFloat, FloatAdd, FloatSub, FloatMul, FloatDiv, FloatPow, FloatNeg, FloatAbs, FloatSqrt,
        FloatLog, FloatExp, FloatSin, FloatCos, Floor, Ceil, Trunc, Round});
    // clang-format on
  }
  using enum shape::Type;
  using enum shape::Field;
  using enum ir::Spacing;
  using enum ir::Check::Kind;
  return agree && is_numbered_as<wire::Type>({Int, Float, Bool}) &&
         is_numbered_as<wire::Field>({Size, Gap, Value}) &&
         is_numbered_as<wire::Spacing>({Packed, Repeated, Gapped, Overlapping}) &&
         is_numbered_as<wire::CheckKind>({Branch, Error, Range});
}
static_assert(enums_agree());

}  // namespace pliant::format
