// For the few loops that are written by hand: those that move data around the generated tiles.
#pragma once

#include <cstring>

/// Compiles a function a second time for AVX2, and has the loader pick one.
#ifdef __x86_64__
#define PLIANT_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define PLIANT_VECTORIZED
#endif

namespace pliant::cpu {

/// From any address. Weights that are mapped from a file need not be aligned.
template <class T>
[[gnu::always_inline]] inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// A function cannot pass these by value, as that differs with and without AVX.
using Floats = float __attribute__((vector_size(32)));
using Integers = int __attribute__((vector_size(32)));

struct [[gnu::packed, gnu::may_alias]] UnalignedFloats {
  Floats lanes;
};
[[gnu::always_inline]] inline UnalignedFloats& floats_at(const float* address) {
  return *reinterpret_cast<UnalignedFloats*>(const_cast<float*>(address));
}

}  // namespace pliant::cpu
