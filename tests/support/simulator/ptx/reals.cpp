// Arithmetic on reals, rounded to nearest. What is approximate or flushes subnormals is unknown
// here, as its result would be a guess.
#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

using enum Type;

/// -0 is below +0.
template <bool IsMax, bool SpreadsNan>
struct Extreme {
  template <typename T>
  T operator()(T a, T b) const {
    if (std::isnan(a) || std::isnan(b)) return std::isnan(a) == SpreadsNan ? a : b;
    return (a == b ? std::signbit(a) : a < b) == IsMax ? b : a;
  }
};

template <typename F, size_t N, typename T>
void apply(const Instruction& i, Warp& warp, Mask mask) {
  warp.map<N>(i, mask, [](auto... bits) { return to_bits<T>(F()(from_bits<T>(bits)...)); });
}

// A sum or product of two float16 is exact in float64, so it is rounded only once.
template <typename F, size_t N>
void apply_to_halves(const Instruction& i, Warp& warp, Mask mask) {
  const Type type = element_of(i.type);
  const auto half = [&](auto... bits) { return narrow(type, F()(widen(type, bits)...)); };
  warp.map<N>(i, mask, [&](auto... bits) {
    return is_pair(i.type) ? half(bits >> 16 ...) << 16 | half(bits...) : half(bits...);
  });
}

template <size_t N, typename F>
void bind(Statement& s, std::initializer_list<Type> allowed, F /*unused*/) {
  const Type type = s.take_type(allowed);
  s.bind(type == F32   ? apply<F, N, float>
         : type == F64 ? apply<F, N, double>
                       : apply_to_halves<F, N>,
         N);
}

template <bool IsMax>
void decode_extreme(Statement& s) {
  if (s.take("NaN")) return bind<2>(s, {F16, F16x2, BF16, BF16x2, F32}, Extreme<IsMax, true>());
  bind<2>(s, {F16, F16x2, BF16, BF16x2, F32, F64}, Extreme<IsMax, false>());
}

}  // namespace

void decode_real(Statement& s) {
  const auto every = {F16, F16x2, BF16, BF16x2, F32, F64};
  const auto ieee = {F16, F16x2, F32, F64};
  const auto wide = {F32, F64};
  if (s.is("min")) return decode_extreme<false>(s);
  if (s.is("max")) return decode_extreme<true>(s);
  if (s.is("neg")) return bind<1>(s, every, [](auto a) { return -a; });
  if (s.is("abs")) return bind<1>(s, every, [](auto a) { return std::abs(a); });
  if (s.is("copysign")) return bind<2>(s, wide, [](auto a, auto b) { return std::copysign(b, a); });

  const bool has_rounding = s.take("rn");
  if (s.is("add")) return bind<2>(s, ieee, [](auto a, auto b) { return a + b; });
  if (s.is("sub")) return bind<2>(s, ieee, [](auto a, auto b) { return a - b; });
  if (s.is("mul")) return bind<2>(s, ieee, [](auto a, auto b) { return a * b; });
  if (!has_rounding) return;
  if (s.is("div")) return bind<2>(s, wide, [](auto a, auto b) { return a / b; });
  if (s.is("rcp")) return bind<1>(s, wide, [](auto a) { return 1 / a; });
  if (s.is("sqrt")) return bind<1>(s, wide, [](auto a) { return std::sqrt(a); });
  if (s.is("fma")) bind<3>(s, wide, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

}  // namespace pliant::simulator::ptx
