// What an operator's expressions call. gpuscan/expressions/printer.py writes the calls.
#pragma once
#include "exponentials.h"

namespace gpuscan::math {

// The builtins spare CPU builds <math.h>, which doubles their time.
#ifdef __CUDACC__
#define GPUSCAN_LIBM(name) ::name
#else
#define GPUSCAN_LIBM(name) __builtin_##name
#endif
#define GPUSCAN_FROM_LIBM(ours, name)                                                              \
  template <class... T> GPUSCAN_INLINE float ours(float x, T... y) { return GPUSCAN_LIBM(name##f)(x, y...); } \
  template <class... T> GPUSCAN_INLINE double ours(double x, T... y) { return GPUSCAN_LIBM(name)(x, y...); }
GPUSCAN_FROM_LIBM(floor, floor) GPUSCAN_FROM_LIBM(ceil, ceil) GPUSCAN_FROM_LIBM(trunc, trunc)
GPUSCAN_FROM_LIBM(round, rint) GPUSCAN_FROM_LIBM(sqrt, sqrt) GPUSCAN_FROM_LIBM(hypot, hypot)
GPUSCAN_FROM_LIBM(expm1, expm1) GPUSCAN_FROM_LIBM(log, log)
GPUSCAN_FROM_LIBM(log1p, log1p) GPUSCAN_FROM_LIBM(sin, sin) GPUSCAN_FROM_LIBM(cos, cos)
GPUSCAN_FROM_LIBM(tanh, tanh) GPUSCAN_FROM_LIBM(atan2, atan2) GPUSCAN_FROM_LIBM(erf, erf)
GPUSCAN_FROM_LIBM(copysign, copysign)
GPUSCAN_FROM_LIBM(float_abs, fabs) GPUSCAN_FROM_LIBM(float_mod, fmod) GPUSCAN_FROM_LIBM(float_pow, pow)
#ifdef __CUDACC__
GPUSCAN_FROM_LIBM(exp, exp)
#else
template <class T> GPUSCAN_INLINE T exp(T x) { return branchless_exp(x); }
#endif
#undef GPUSCAN_FROM_LIBM
#undef GPUSCAN_LIBM

template <class T> constexpr bool kIsSigned = T(-1) < T(0);

template <class T> GPUSCAN_INLINE T abs(T x) {
  if constexpr (kIsFloat<T>) return float_abs(x);
  else return kIsSigned<T> && x < T(0) ? T(-x) : x;
}

template <class T> GPUSCAN_INLINE bool isfinite(T x) { return abs(x) < T(infinity()); }

// A product in which 0 wins over an infinity or a NaN.
template <class T> GPUSCAN_INLINE T mul_zero_wins(T a, T b) { return (a == 0) | (b == 0) ? T(0) : a * b; }
// The same with one comparison, where only `a` can be an exact 0.
template <class T> GPUSCAN_INLINE T mul_first_zero_wins(T a, T b) { return a == 0 ? a : a * b; }

// A NaN outranks every number, as in torch.
template <bool kMax, class T> GPUSCAN_INLINE T extreme(T a, T b) {
  if constexpr (kSame<T, float>) {
    // One instruction instead of three. It ranks +0 above -0, so the portable form does too.
#if __CUDA_ARCH__ >= 800
    if constexpr (kMax) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    // The first line is one instruction on a CPU. Equal numbers can differ only in the sign of a zero.
    const uint32_t found = bit_cast<uint32_t>((kMax ? a > b : a < b) ? a : b);
    const uint32_t if_equal = -uint32_t(a == b), bits = bit_cast<uint32_t>(a);
    return chosen(a != a, a, bit_cast<float>(kMax ? found & (bits | ~if_equal) : found | (bits & if_equal)));
#endif
  } else {
    return (kMax ? a >= b : a <= b) | (a != a) ? a : b;
  }
}
template <class T> GPUSCAN_INLINE T maximum(T a, T b) { return extreme<true>(a, b); }
template <class T> GPUSCAN_INLINE T minimum(T a, T b) { return extreme<false>(a, b); }

// An integer beyond the range of To stays beyond every element, where a cast would wrap it round.
template <class To, class From> GPUSCAN_INLINE To saturated(From x) {
  constexpr bool kSigned = To(-1) < To(1);
  constexpr int kBits = kSame<To, bool> ? 1 : 8 * sizeof(To) - kSigned;
  constexpr __int128 kHighest = (__int128(1) << kBits) - 1, kLowest = kSigned ? -kHighest - 1 : 0;
  return To(min(max(__int128(x), kLowest), kHighest));
}

// A CPU traps on an integer divisor of 0, and may on -1. Dividing by 0 gives 0 here.
template <class T> GPUSCAN_INLINE T fmod(T a, T b) {
  if constexpr (kIsFloat<T>) return float_mod(a, b);
  else return b == 0 || (kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T> GPUSCAN_INLINE bool has_other_sign(T rest, T b) {
  return (rest != 0) & ((rest < T(0)) != (b < T(0)));
}

template <class T> GPUSCAN_INLINE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return has_other_sign(rest, b) ? T(rest + b) : rest;
}

template <class T> GPUSCAN_INLINE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (kIsFloat<T>) {
    const T quotient = round((a - rest) / b) - has_other_sign(rest, b);
    return b == 0 ? a / b : quotient == 0 ? copysign(T(0), a / b) : quotient;
  } else {
    return b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? T(-a) : T(a / b - has_other_sign(rest, b));
  }
}

template <class T> GPUSCAN_INLINE T pow(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return float_pow(a, b);
  } else {
    if (b < T(0)) return abs(a) != 1 ? T(0) : b & 1 ? a : T(1);
    Word result = 1;
    for (Word power = a, rest = b; rest; rest >>= 1, power *= power) result *= rest & 1 ? power : 1;
    return T(result);
  }
}

template <class T> GPUSCAN_INLINE T shift_left(T a, T by) { return Word(by) < 8 * sizeof(T) ? T(Word(a) << by) : T(0); }
template <class T> GPUSCAN_INLINE T shift_right(T a, T by) {
  return Word(by) < 8 * sizeof(T) ? T(a >> by) : T(-(a < T(0)));
}

template <class T> GPUSCAN_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

template <class T> GPUSCAN_INLINE T logaddexp(T a, T b) {
  return maximum(a, b) + quick_log1p(quick_exp(a == b ? T(0) : -abs(a - b)));
}

}  // namespace gpuscan::math
