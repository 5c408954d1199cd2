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

}  // namespace pliant::cpu
