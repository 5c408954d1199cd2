// Loads, stores, atomics and the conversion of addresses.
#include <algorithm>
#include <cstring>

#include "support/simulator/ptx/memory.h"
#include "support/simulator/ptx/outline.h"
#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

enum class Atomic : uint8_t { Add, Min, Max, And, Or, Xor, Exchange, Swap };

template <typename T>
uint64_t read(const std::byte* place) {
  T value;
  std::memcpy(&value, place, sizeof(T));
  return to_bits(value);
}

template <typename T>
void load(const Instruction& i, Warp& warp, Mask mask) {
  const Lanes& base = warp.in(i.in[0]);
  const auto reach = [&](int lane) {
    return warp.memory().reach(i, base[lane] + i.offset, sizeof(T) * i.outputs, warp.thread());
  };
  if (i.in[0] < 0 && mask == ~Mask{0} && warp.memory().is_uniform(i, base[0])) {
    const std::byte* place = reach(0);
    for (int k = 0; k < i.outputs; ++k) warp.out(i.out[k]).fill(read<T>(place + k * sizeof(T)));
    return;
  }
  warp.for_each(mask, [&](int lane) {
    const std::byte* place = reach(lane);
    for (int k = 0; k < i.outputs; ++k) warp.out(i.out[k])[lane] = read<T>(place + k * sizeof(T));
  });
}

template <typename T>
void store(const Instruction& i, Warp& warp, Mask mask) {
  const Lanes& base = warp.in(i.in[0]);
  const int count = i.inputs - 1;
  warp.for_each(mask, [&](int lane) {
    std::byte* place =
        warp.memory().reach(i, base[lane] + i.offset, sizeof(T) * count, warp.thread());
    for (int k = 0; k < count; ++k)
      std::memcpy(place + k * sizeof(T), &warp.in(i.in[k + 1])[lane], sizeof(T));
  });
}

uint64_t add(Type type, uint64_t a, uint64_t b, bool is_global) {
  if (is_integer(type)) return a + b;
  if (type == Type::F32 && is_global) {
    const auto flush = [](float x) { return std::isnormal(x) || !std::isfinite(x) ? x : x * 0; };
    return to_bits(flush(flush(from_bits<float>(a)) + flush(from_bits<float>(b))));
  }
  return narrow(type, widen(type, a) + widen(type, b));
}

void atomic(const Instruction& i, Warp& warp, Mask mask) {
  const size_t bytes = bits_of(i.type) / 8;
  warp.for_each(mask, [&](int lane) {
    const uint64_t address = warp.in(i.in[0])[lane] + i.offset;
    std::byte* place = warp.memory().reach(i, address, bytes, warp.thread());
    uint64_t old = 0;
    std::memcpy(&old, place, bytes);
    old = extend(i.type, old);
    const uint64_t b = extend(i.type, warp.in(i.in[1])[lane]);
    const bool is_less =
        is_signed(i.type) ? static_cast<int64_t>(b) < static_cast<int64_t>(old) : b < old;
    uint64_t value = b;
    switch (static_cast<Atomic>(i.variant)) {
      case Atomic::Add: value = add(i.type, old, b, Memory::is_allocated(i.space, address)); break;
      case Atomic::Min: value = is_less ? b : old; break;
      case Atomic::Max: value = is_less ? old : b; break;
      case Atomic::And: value = old & b; break;
      case Atomic::Or: value = old | b; break;
      case Atomic::Xor: value = old ^ b; break;
      case Atomic::Exchange: break;
      case Atomic::Swap: value = old == b ? warp.in(i.in[2])[lane] : old; break;
    }
    std::memcpy(place, &value, bytes);
    warp.out(i.out[0])[lane] = old;
  });
}

Space take_space(Statement& s) {
  const std::optional<Space> space = find_space(s.next_modifier());
  if (space) s.take(s.next_modifier());
  return s.instruction().space = space.value_or(Space::Generic);
}

void decode_transfer(Statement& s) {
  Instruction& i = s.instruction();
  const bool is_load = s.is("ld");
  const bool is_volatile = s.take("volatile");
  const Space space = take_space(s);
  s.require(!is_volatile || space <= Space::Shared);
  const bool is_cached = is_load && !is_volatile && space == Space::Global && s.take("nc");
  const size_t count = s.take("v2") ? 2 : s.take("v4") ? 4 : 1;
  const Type type = s.take_type();
  s.require((is_integer(type) || type == Type::F32 || type == Type::F64) &&
            count * bits_of(type) <= 128);
  // LLVM 19 can fold a conversion to float64 into a load of float32, which ptxas refuses.
  s.require(type != Type::F32 || s.argument(is_load ? 0 : 1).width != 64);
  const int size = std::countr_zero(static_cast<unsigned>(bits_of(type) / 8));
  if (is_load) {
    constexpr std::array kUnsigned = {load<uint8_t>, load<uint16_t>, load<uint32_t>,
                                      load<uint64_t>};
    constexpr std::array kSigned = {load<int8_t>, load<int16_t>, load<int32_t>, load<int64_t>};
    i.run = (is_signed(type) ? kSigned : kUnsigned)[size];
    i.access = is_cached ? Access::Cached : Access::Read;
    s.take_output(count);
    s.take_address();
  } else {
    s.require(space != Space::Const);
    i.run = std::array{store<uint8_t>, store<uint16_t>, store<uint32_t>, store<uint64_t>}[size];
    i.access = Access::Write;
    s.take_address();
    s.take_input(count);
  }
}

void decode_atomic(Statement& s) {
  using enum Type;
  Instruction& i = s.instruction();
  s.require(take_space(s) <= Space::Shared);
  i.variant = s.take_one({"add", "min", "max", "and", "or", "xor", "exch", "cas"});
  const auto op = static_cast<Atomic>(i.variant);
  if (op == Atomic::Add && s.take("noftz")) {
    s.take_type({F16});
  } else if (op == Atomic::Add) {
    s.take_type({U32, S32, U64, F32, F64});
  } else if (op == Atomic::Min || op == Atomic::Max) {
    s.take_type({U32, S32, U64, S64});
  } else {
    s.require(s.take_type({B16, B32, B64}) != B16 || op == Atomic::Swap);
  }
  i.run = atomic;
  i.access = op == Atomic::Swap ? Access::Swap : Access::Atomic;
  s.take_output();
  s.take_address();
  s.take_input();
  if (op == Atomic::Swap) s.take_input();
}

void decode_address(Statement& s) {
  const bool is_from_generic = s.take("to");
  const Space space = take_space(s);
  s.require(space != Space::Generic && space != Space::Param);
  s.take_type({Type::U64});
  if (space == Space::Global) return s.lanewise([](uint64_t a) { return a; });
  if (is_from_generic) return s.lanewise([](uint64_t a) { return a - Variable::kWindow; });
  s.lanewise([](uint64_t a) { return a + Variable::kWindow; });
}

}  // namespace

void decode_access(Statement& s) {
  if (s.is("ld") || s.is("st")) decode_transfer(s);
  if (s.is("atom")) decode_atomic(s);
  if (s.is("cvta")) decode_address(s);
}

}  // namespace pliant::simulator::ptx
