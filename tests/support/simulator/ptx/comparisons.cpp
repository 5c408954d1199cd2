// setp and testp. The variant of each is the set of outcomes for which it is true.
#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

using enum Type;

constexpr uint8_t kLess = 1;
constexpr uint8_t kEqual = 2;
constexpr uint8_t kMore = 4;
constexpr uint8_t kUnordered = 8;

template <typename T>
uint64_t holds(uint8_t outcomes, T a, T b) {
  const int ordered = (a < b) * kLess | (a == b) * kEqual | (a > b) * kMore;
  return ((ordered | (ordered == 0) * kUnordered) & outcomes) != 0;
}

template <typename T>
void compare(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<2>(i, mask, [outcomes = i.variant](uint64_t a, uint64_t b) {
    return holds(outcomes, from_bits<T>(a), from_bits<T>(b));
  });
}

void compare_halves(const Instruction& i, Warp& warp, Mask mask) {
  warp.for_each(mask, [&](int lane) {
    const uint64_t a = warp.in(i.in[0])[lane];
    const uint64_t b = warp.in(i.in[1])[lane];
    for (int k = 0; k < i.outputs; ++k)
      warp.out(i.out[k])[lane] = holds(i.variant, widen(F16, a >> 16 * k), widen(F16, b >> 16 * k));
  });
}

Handler comparer(Type type) {
  switch (type) {
    case B16:
    case U16: return compare<uint16_t>;
    case B32:
    case U32: return compare<uint32_t>;
    case B64:
    case U64: return compare<uint64_t>;
    case S16: return compare<int16_t>;
    case S32: return compare<int32_t>;
    case S64: return compare<int64_t>;
    case F32: return compare<float>;
    case F64: return compare<double>;
    default: return compare_halves;
  }
}

void decode_setp(Statement& s) {
  Instruction& i = s.instruction();
  // In both lists, the place of a name is its set of outcomes. No modifier is called "-".
  if (const auto outcomes = s.take_any({"-", "lo", "-", "ls", "hi", "-", "hs"})) {
    i.variant = *outcomes;
    s.take_type({U16, U32, U64});
  } else {
    i.variant = s.take_one({"-", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                            "leu", "gtu", "neu", "geu"});
    s.take_type({B16, B32, B64, U16, U32, U64, S16, S32, S64, F16, F16x2, F32, F64});
    s.require(!is_integer(i.type) || i.variant < (kLess | kEqual | kMore));
    s.require(i.type > B64 || i.variant == kEqual || i.variant == (kLess | kMore));
  }
  i.run = comparer(i.type);
  s.take_output(is_pair(i.type) ? 2 : 1, Argument::Form::Both);
  s.take_input();
  s.take_input();
}

template <typename T>
void classify(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<1>(i, mask,
              [&](uint64_t a) { return i.variant >> std::fpclassify(from_bits<T>(a)) & 1; });
}

void decode_testp(Statement& s) {
  constexpr uint8_t kNormal = 1 << FP_NORMAL | 1 << FP_ZERO;  // PTX counts zeros as normal
  constexpr uint8_t kFinite = kNormal | 1 << FP_SUBNORMAL;
  constexpr std::array<uint8_t, 6> kClasses = {
      kFinite,     1 << FP_INFINITE, kFinite | 1 << FP_INFINITE,
      1 << FP_NAN, kNormal,          1 << FP_SUBNORMAL};
  s.instruction().variant =
      kClasses[s.take_one({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  s.bind(s.take_type({F32, F64}) == F32 ? classify<float> : classify<double>, 1);
}

}  // namespace

void decode_comparison(Statement& s) {
  if (s.is("setp")) decode_setp(s);
  if (s.is("testp")) decode_testp(s);
}

}  // namespace pliant::simulator::ptx
