// Logic, shifts and fields of bits.
#include <algorithm>

#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

using enum Type;

void decode_logic(Statement& s) {
  s.take_type({Pred, B16, B32, B64});
  if (s.is("and")) s.lanewise([](uint64_t a, uint64_t b) { return a & b; });
  if (s.is("or")) s.lanewise([](uint64_t a, uint64_t b) { return a | b; });
  if (s.is("xor")) s.lanewise([](uint64_t a, uint64_t b) { return a ^ b; });
  if (s.is("not")) s.lanewise([](uint64_t a) { return ~a; });
}

// A shift by the width or more leaves only the fill.
void shift_right(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<2>(i, mask, [type = i.type](uint64_t a, uint32_t count) -> uint64_t {
    a = extend(type, a);
    if (is_signed(type)) return static_cast<int64_t>(a) >> std::min(count, 63U);
    return count < 64 ? a >> count : 0;
  });
}

void decode_funnel(Statement& s) {
  const bool is_left = s.take_one({"r", "l"}) == 1;
  s.instruction().variant = s.take_one({"wrap", "clamp"}) * 2 + is_left;
  s.take_type({B32});
  const auto run = [](const Instruction& i, Warp& warp, Mask mask) {
    warp.map<3>(i, mask, [variant = i.variant](uint32_t low, uint64_t high, uint32_t count) {
      count = (variant & 2) != 0 ? std::min(count, 32U) : count & 31;
      return (high << 32 | low) >> ((variant & 1) != 0 ? 32 - count : count);
    });
  };
  s.bind(run, 3);
}

void extract(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<3>(i, mask, [type = i.type](uint64_t a, uint8_t start, uint8_t length) -> uint64_t {
    if (length == 0) return 0;
    a = extend(type, a);
    const bool is_filled = is_signed(type) && (a >> std::min(start + length - 1, 63) & 1) != 0;
    const uint64_t field = low_bits(std::clamp<int>(bits_of(type) - start, 0, length));
    return (a >> (start & 63) & field) | (is_filled ? ~field : 0);
  });
}

uint64_t insert(uint64_t a, uint64_t b, uint8_t start, uint8_t length) {
  if (start >= 64) return b;
  const uint64_t field = low_bits(length) << start;
  return (b & ~field) | (a << start & field);
}

// Each digit picks one of eight bytes. Its top bit asks for that byte's sign instead.
uint64_t permute(uint32_t a, uint64_t b, uint32_t digits) {
  uint64_t result = 0;
  for (int k = 0; k < 4; ++k, digits >>= 4) {
    const uint64_t byte = (b << 32 | a) >> 8 * (digits & 7) & 0xFF;
    result |= ((digits & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * k;
  }
  return result;
}

template <typename T>
void decode_count(Statement& s) {
  if (s.is("clz")) s.lanewise([](T a) { return std::countl_zero(a); });
  if (s.is("popc")) s.lanewise([](T a) { return std::popcount(a); });
  if (s.is("brev")) {
    s.lanewise([](T a) {
      T result = 0;
      for (size_t k = 0; k < 8 * sizeof(T); ++k) result = result << 1 | (a >> k & 1);
      return result;
    });
  }
}

}  // namespace

void decode_bits(Statement& s) {
  if (s.is("and") || s.is("or") || s.is("xor") || s.is("not")) {
    decode_logic(s);
  } else if (s.is("shl")) {
    s.take_type({B16, B32, B64});
    s.lanewise([](uint64_t a, uint32_t count) { return count < 64 ? a << count : 0; });
  } else if (s.is("shr")) {
    s.take_type({B16, B32, B64, U16, U32, U64, S16, S32, S64});
    s.bind(shift_right, 2);
  } else if (s.is("shf")) {
    decode_funnel(s);
  } else if (s.is("bfe")) {
    s.take_type({U32, U64, S32, S64});
    s.bind(extract, 3);
  } else if (s.is("bfi")) {
    s.take_type({B32, B64});
    s.bind([](const Instruction& i, Warp& warp, Mask mask) { warp.map<4>(i, mask, insert); }, 4);
  } else if (s.is("prmt")) {
    s.take_type({B32});
    s.bind([](const Instruction& i, Warp& warp, Mask mask) { warp.map<3>(i, mask, permute); }, 3);
  } else if (s.is("clz") || s.is("popc") || s.is("brev")) {
    s.take_type({B32, B64}) == B32 ? decode_count<uint32_t>(s) : decode_count<uint64_t>(s);
  }
}

}  // namespace pliant::simulator::ptx
