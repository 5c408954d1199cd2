// cvt, between any two types.
#include <algorithm>

#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

uint64_t highest(Type type) { return low_bits(bits_of(type) - (is_signed(type) ? 1 : 0)); }
int64_t lowest(Type type) { return is_signed(type) ? static_cast<int64_t>(~highest(type)) : 0; }

double round_whole(double x, Rounding rounding) {
  if (rounding == Rounding::Nearest) return std::rint(x);
  if (rounding == Rounding::Zero) return std::trunc(x);
  return rounding == Rounding::Down ? std::floor(x) : std::ceil(x);
}

bool is_negative(Type type, uint64_t extended) { return is_signed(type) && extended >> 63 != 0; }

void wrap(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<1>(i, mask, [from = i.source_type, to = i.type](uint64_t a) {
    return extend(to, extend(from, a));
  });
}

void saturate(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<1>(i, mask, [from = i.source_type, to = i.type](uint64_t a) {
    a = extend(from, a);
    return is_negative(from, a) ? to_bits(std::max(static_cast<int64_t>(a), lowest(to)))
                                : std::min(a, highest(to));
  });
}

void integer_to_real(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<1>(i, mask, [&](uint64_t a) {
    a = extend(i.source_type, a);
    const bool is_below = is_negative(i.source_type, a);
    return narrow(i.type, is_below, is_below ? -a : a, 0, i.rounding);
  });
}

// It always saturates. NaN gives zero, or only the top bit if either type has 64.
void real_to_integer(const Instruction& i, Warp& warp, Mask mask) {
  const Type to = i.type;
  const bool is_wide = i.source_type == Type::F64 || bits_of(to) == 64;
  warp.map<1>(i, mask, [&](uint64_t a) -> uint64_t {
    const double x = round_whole(widen(i.source_type, a), i.rounding);
    if (std::isnan(x)) return is_wide ? extend(to, 1ULL << (bits_of(to) - 1)) : 0;
    if (x <= static_cast<double>(lowest(to))) return lowest(to);
    if (x >= static_cast<double>(highest(to))) return highest(to);
    return x < 0 ? to_bits(static_cast<int64_t>(x)) : static_cast<uint64_t>(x);
  });
}

template <bool IsWhole>
void real_to_real(const Instruction& i, Warp& warp, Mask mask) {
  const bool saturates = i.variant != 0;
  warp.map<1>(i, mask, [&](uint64_t a) {
    double x = widen(i.source_type, a);
    if (IsWhole) x = round_whole(x, i.rounding);
    if (saturates) x = x > 0 ? std::min(x, 1.0) : 0;
    return narrow(i.type, x, i.rounding);
  });
}

void reals_to_pair(const Instruction& i, Warp& warp, Mask mask) {
  const auto half = [&](uint64_t a) {
    return narrow(element_of(i.type), from_bits<float>(a), i.rounding);
  };
  warp.map<2>(i, mask, [&](uint64_t a, uint64_t b) { return half(a) << 16 | half(b); });
}

}  // namespace

void decode_conversion(Statement& s) {
  if (!s.is("cvt")) return;
  Instruction& i = s.instruction();
  const std::optional<int> mode = s.take_any({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
  const bool rounds = mode && *mode < 4;
  const bool is_whole = mode && *mode >= 4;
  const bool saturates = s.take("sat");
  const Type to = i.type = s.take_type();
  const Type from = i.source_type = s.take_type();
  i.rounding = static_cast<Rounding>(mode.value_or(0) % 4);
  i.variant = saturates;
  s.require(to >= Type::U8 && to != Type::Pred && from >= Type::U8 && from <= Type::F64);
  // PTX 7.0 makes bfloat16 and pairs from float32 alone, and makes nothing from them.
  s.require(from != Type::BF16);
  if (to == Type::BF16 || is_pair(to))
    s.require(from == Type::F32 && rounds && i.rounding <= Rounding::Zero && !saturates);

  if (is_pair(to)) return s.bind(reals_to_pair, 2);
  if (is_integer(from) && is_integer(to)) {
    s.require(!mode);
    s.bind(saturates ? saturate : wrap, 1);
  } else if (is_integer(from)) {
    s.require(rounds && !saturates);
    s.bind(integer_to_real, 1);
  } else if (is_integer(to)) {
    s.require(is_whole);
    s.bind(real_to_integer, 1);
  } else {
    s.require(rounds == (bits_of(to) < bits_of(from)) && (!is_whole || to == from));
    s.bind(is_whole ? real_to_real<true> : real_to_real<false>, 1);
  }
}

}  // namespace pliant::simulator::ptx
