// The types of PTX, and how their bits stand for numbers.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

namespace pliant::simulator::ptx {

// clang-format off
enum class Type : uint8_t {
  B8, B16, B32, B64, U8, U16, U32, U64, S8, S16, S32, S64, BF16, F16, F32, F64, BF16x2, F16x2, Pred
};
// clang-format on
enum class Rounding : uint8_t { Nearest, Zero, Down, Up };

/// From a name without its dot.
std::optional<Type> find_type(std::string_view name);

constexpr bool is_integer(Type type) { return type <= Type::S64; }
constexpr bool is_signed(Type type) { return type >= Type::S8 && type <= Type::S64; }
constexpr bool is_pair(Type type) { return type == Type::BF16x2 || type == Type::F16x2; }

/// The type of each half of a pair, or else the type itself.
constexpr Type element_of(Type type) {
  return type == Type::BF16x2 ? Type::BF16 : type == Type::F16x2 ? Type::F16 : type;
}

constexpr int bits_of(Type type) {
  if (type == Type::Pred) return 1;
  if (type == Type::BF16) return 16;
  return is_pair(type) ? 32 : 8 << (static_cast<int>(type) % 4);
}

constexpr uint64_t low_bits(unsigned count) { return count >= 64 ? ~0ULL : (1ULL << count) - 1; }

/// To 64 bits: with the sign if the type is a signed integer, and else with zeros.
constexpr uint64_t extend(Type type, uint64_t bits) {
  const uint64_t sign = is_signed(type) ? 1ULL << (bits_of(type) - 1) : 0;
  return ((bits & low_bits(bits_of(type))) ^ sign) - sign;
}

template <typename T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else if constexpr (std::is_same_v<T, bool>) {
    return (bits & 1) != 0;
  } else {
    return static_cast<T>(bits);
  }
}

/// As on a GPU, float32 arithmetic makes only one NaN.
template <typename T>
uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? 0x7FFF'FFFF : std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return static_cast<uint64_t>(value);  // NOLINT(bugprone-signed-char-misuse)
  }
}

/// The exact value of any real type.
double widen(Type type, uint64_t bits);
/// The bits of a real type, after one rounding.
uint64_t narrow(Type type, double value, Rounding rounding = Rounding::Nearest);
/// The same for `magnitude * 2^exponent`.
uint64_t narrow(Type type, bool is_negative, uint64_t magnitude, int exponent, Rounding rounding);

}  // namespace pliant::simulator::ptx
