// The shuffles of two AVX2 vectors that take one quick instruction for each result. They only move
// bits, so they serve any numbers of 4 or 8 bytes.
#pragma once
#include "../numbers.h"

namespace gpuscan::cpu {

using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));

enum class Shuffle {
  unzip,            // within each 16-byte half: the even lanes of both vectors, and the odd ones
  zip,              // the inverse
  exchange_halves,  // the low halves of both, and the high ones; it is its own inverse
};

// The indices count through `a` and on into `b`.
template <int... kIndices, class Vector> GPUSCAN_INLINE void pick_lanes(Vector& to, const Vector& a, const Vector& b) {
  to = __builtin_shuffle(a, b, decltype(a < b){kIndices...});
}

// One instruction could pick both high halves, but the first Zen cores take longer over it than over these
// two. GCC would merge them again if they were not in assembly.
template <class Vector> GPUSCAN_INLINE void pick_high_halves(Vector& to, const Vector& a, const Vector& b) {
  asm("vextractf128 $1, %1, %x0; vpblendd $0xf0, %2, %0, %0" : "=&x"(to) : "x"(a), "xm"(b));
}

template <Shuffle kKind> GPUSCAN_INLINE void shuffle(Floats& first, Floats& second) {
  const Floats a = first, b = second;
  if constexpr (kKind == Shuffle::unzip) {
    pick_lanes<0, 2, 8, 10, 4, 6, 12, 14>(first, a, b);
    pick_lanes<1, 3, 9, 11, 5, 7, 13, 15>(second, a, b);
  } else if constexpr (kKind == Shuffle::zip) {
    pick_lanes<0, 8, 1, 9, 4, 12, 5, 13>(first, a, b);
    pick_lanes<2, 10, 3, 11, 6, 14, 7, 15>(second, a, b);
  } else {
    pick_lanes<0, 1, 2, 3, 8, 9, 10, 11>(first, a, b);
    pick_high_halves(second, a, b);
  }
}

template <Shuffle kKind> GPUSCAN_INLINE void shuffle(Doubles& first, Doubles& second) {
  const Doubles a = first, b = second;
  if constexpr (kKind == Shuffle::exchange_halves) {
    pick_lanes<0, 1, 4, 5>(first, a, b);
    pick_high_halves(second, a, b);
  } else {  // with two lanes to a half, zip and unzip are the same
    pick_lanes<0, 4, 2, 6>(first, a, b);
    pick_lanes<1, 5, 3, 7>(second, a, b);
  }
}

}  // namespace gpuscan::cpu
