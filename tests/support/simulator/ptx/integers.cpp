// Integer arithmetic. What needs only the low bits of its inputs is done in 64, for every type.
#include <algorithm>

#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

enum class Part : uint8_t { Low, High, Wide };

constexpr uint64_t kUnspecified = 0x5A5A'5A5A'5A5A'5A5A;

template <typename T, Part P>
uint64_t product(uint64_t a, uint64_t b) {
  if constexpr (P == Part::Low) return a * b;
  const auto whole =
      static_cast<__uint128_t>(from_bits<T>(a)) * static_cast<__uint128_t>(from_bits<T>(b));
  return static_cast<uint64_t>(P == Part::High ? whole >> 8 * sizeof(T) : whole);
}

template <typename T, Part P>
void decode_product(Statement& s) {
  if (s.is("mul")) return s.lanewise([](uint64_t a, uint64_t b) { return product<T, P>(a, b); });
  s.lanewise([](uint64_t a, uint64_t b, uint64_t c) { return product<T, P>(a, b) + c; });
}

template <typename T>
void decode_as(Statement& s, std::optional<Part> part) {
  constexpr bool kIsSigned = std::is_signed_v<T>;
  s.require(part.has_value() == (s.is("mul") || s.is("mad")));
  if (part == Part::Low) decode_product<uint64_t, Part::Low>(s);
  if (part == Part::High) decode_product<T, Part::High>(s);
  if (part == Part::Wide && sizeof(T) < 8) decode_product<T, Part::Wide>(s);
  if (s.is("add")) s.lanewise([](uint64_t a, uint64_t b) { return a + b; });
  if (s.is("sub")) s.lanewise([](uint64_t a, uint64_t b) { return a - b; });
  if (s.is("min")) s.lanewise([](T a, T b) { return std::min(a, b); });
  if (s.is("max")) s.lanewise([](T a, T b) { return std::max(a, b); });
  if constexpr (kIsSigned) {
    if (s.is("neg")) s.lanewise([](uint64_t a) { return -a; });
    if (s.is("abs")) s.lanewise([](T a) { return a < 0 ? -to_bits(a) : to_bits(a); });
  }
  // The host would trap on zero, and on the lowest number over -1.
  if (s.is("div")) {
    s.lanewise([](T a, T b) {
      if (b == 0) return kUnspecified;
      return kIsSigned && b == static_cast<T>(-1) ? -to_bits(a) : to_bits(a / b);
    });
  }
  if (s.is("rem")) {
    s.lanewise([](T a, T b) {
      if (b == 0) return kUnspecified;
      return kIsSigned && b == static_cast<T>(-1) ? 0 : to_bits(a % b);
    });
  }
}

}  // namespace

void decode_integer(Statement& s) {
  using enum Type;
  if (!is_integer(s.last_type().value_or(Pred))) return;
  std::optional<Part> part;
  if (const auto place = s.take_any({"lo", "hi", "wide"})) part = static_cast<Part>(*place);
  switch (s.take_type({U16, U32, U64, S16, S32, S64})) {
    case U16: return decode_as<uint16_t>(s, part);
    case U32: return decode_as<uint32_t>(s, part);
    case U64: return decode_as<uint64_t>(s, part);
    case S16: return decode_as<int16_t>(s, part);
    case S32: return decode_as<int32_t>(s, part);
    default: return decode_as<int64_t>(s, part);
  }
}

}  // namespace pliant::simulator::ptx
