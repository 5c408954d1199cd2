#include "support/simulator/ptx/types.h"

#include <algorithm>
#include <array>

namespace pliant::simulator::ptx {
namespace {

int fraction_bits(Type type) {
  return type == Type::F32 ? 23 : type == Type::F64 ? 52 : type == Type::F16 ? 10 : 7;
}

uint64_t infinity_of(Type type) {
  return low_bits(bits_of(type) - 1) & ~low_bits(fraction_bits(type));
}

uint64_t sign_of(Type type, bool is_negative) {
  return static_cast<uint64_t>(is_negative) << (bits_of(type) - 1);
}

}  // namespace

std::optional<Type> find_type(std::string_view name) {
  static constexpr std::array<std::string_view, 19> kNames = {
      "b8",  "b16", "b32",  "b64", "u8",  "u16", "u32",    "u64",   "s8",  "s16",
      "s32", "s64", "bf16", "f16", "f32", "f64", "bf16x2", "f16x2", "pred"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Type>(found - kNames.begin());
}

double widen(Type type, uint64_t bits) {
  if (type == Type::F32) return from_bits<float>(bits);
  if (type == Type::F64) return from_bits<double>(bits);
  if (type == Type::BF16) return from_bits<float>(bits << 16);
  const uint64_t rest = bits & 0x7FFF;
  const double magnitude = rest > 0x7C00    ? NAN
                           : rest == 0x7C00 ? INFINITY
                           : rest < 0x400   ? static_cast<double>(rest) * 0x1p-24
                                            : from_bits<float>(rest << 13) * 0x1p112;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

uint64_t narrow(Type type, double value, Rounding rounding) {
  if (type == Type::F64) return to_bits(value);
  if (std::isnan(value)) return low_bits(bits_of(type) - 1);
  if (std::isinf(value)) return sign_of(type, value < 0) | infinity_of(type);
  const uint64_t bits = to_bits(value);
  const int field = static_cast<int>(bits >> 52 & 0x7FF);
  const uint64_t magnitude = (bits & low_bits(52)) | (field != 0 ? 1ULL << 52 : 0);
  return narrow(type, std::signbit(value), magnitude, std::max(field, 1) - 1075, rounding);
}

uint64_t narrow(Type type, bool is_negative, uint64_t magnitude, int exponent, Rounding rounding) {
  const uint64_t sign = sign_of(type, is_negative);
  if (magnitude == 0) return sign;
  const int fraction = fraction_bits(type);
  const int least = 2 - (1 << (bits_of(type) - fraction - 2));  // of a normal number's exponents
  const int zeros = std::countl_zero(magnitude);
  const int leading = exponent + 63 - zeros;
  magnitude <<= zeros;

  const int dropped = 63 - fraction + std::max(least - leading, 0);
  const uint64_t kept = dropped >= 64 ? 0 : magnitude >> dropped;
  const uint64_t rest = dropped > 64 ? 1 : magnitude << (64 - dropped);
  const bool is_nearest = rounding == Rounding::Nearest;
  const bool is_outward = rounding == (is_negative ? Rounding::Down : Rounding::Up);
  const bool goes_up = is_nearest ? rest > (1ULL << 63) - (kept & 1) : is_outward && rest != 0;

  // The leading bit of `kept` adds one to the exponent's field, and so may a carry.
  const uint64_t bits =
      (static_cast<uint64_t>(std::max(leading - least, 0)) << fraction) + kept + goes_up;
  return sign | std::min(bits, infinity_of(type) - (is_nearest || is_outward ? 0 : 1));
}

}  // namespace pliant::simulator::ptx
