// Helpers for the expressions of the built-in operators.
#pragma once
#include "numbers.h"

namespace gpuscan {

// A NaN outranks every number, as in torch.
template <bool kMax, class T> GPUSCAN_INLINE bool outranks_or_ties(T x, T y) {
  return (kMax ? x >= y : x <= y) | (x != x);
}

template <bool kMax, class T> GPUSCAN_INLINE T extreme(T a, T b) {
  return outranks_or_ties<kMax>(a, b) ? a : b;
}

// One instruction instead of three. It ranks +0 above -0, so the portable form does too.
template <bool kMax> GPUSCAN_INLINE float extreme(float a, float b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kMax) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  if (a == b) return bool(bit_cast<uint32_t>(a) >> 31) == kMax ? b : a;
  return outranks_or_ties<kMax>(a, b) ? a : b;
#endif
}

// An integer beyond the range of To stays beyond every element, where a cast would wrap it round.
template <class To, class From> GPUSCAN_INLINE auto saturated(From x) {
  if constexpr (kIsFloat<To> || kIsFloat<From>) {
    return x;
  } else {
    constexpr bool kSigned = To(-1) < To(1);
    constexpr int kBits = kSame<To, bool> ? 1 : 8 * sizeof(To) - kSigned;
    constexpr __int128 kHighest = (__int128(1) << kBits) - 1, kLowest = kSigned ? -kHighest - 1 : 0;
    return To(min(max(__int128(x), kLowest), kHighest));
  }
}

// Whether b replaces a. An index of -1 marks a value that is no element.
template <bool kMax, class T, class I> GPUSCAN_INLINE bool last_wins(T a, T b, I b_index) {
  return (b_index >= 0) & outranks_or_ties<kMax>(b, a);
}

template <bool kMax, class T, class I> GPUSCAN_INLINE bool first_wins(T a, I a_index, T b) {
  return (a_index < 0) | !outranks_or_ties<kMax>(a, b);
}

// The builtins spare CPU builds <math.h>, which doubles their time.
GPUSCAN_INLINE float exponential(float x) {
#ifdef __CUDA_ARCH__
  // Its error grows with -x, but a term that far below the peak weighs nothing.
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
  return x;
#else
  return __builtin_expf(x);
#endif
}
GPUSCAN_INLINE double exponential(double x) { return __builtin_exp(x); }
GPUSCAN_INLINE float magnitude(float x) { return __builtin_fabsf(x); }
GPUSCAN_INLINE double magnitude(double x) { return __builtin_fabs(x); }

// For x >= 0, or -1.
GPUSCAN_INLINE float log_one_plus(float x) {
#ifdef __CUDA_ARCH__
  // log1pf would be a third of the kernel. The hardware's log is good from 1.5 up; below that, a
  // minimax polynomial with a relative error of 3e-8. The compiler would branch between them.
  const float high = fmaf(fmaf(0.0393423215f, x, -0.114779212f), x, 0.185177192f);
  const float series = fmaf(fmaf(fmaf(high, x, -0.247719824f), x, 0.333166838f), x, -0.499995887f);
  float result;
  asm("{.reg .pred p; lg2.approx.ftz.f32 %0, %1; mul.f32 %0, %0, 0.693147181;"
      "setp.lt.f32 p, %2, 0.5; selp.f32 %0, %3, %0, p;}"
      : "=&f"(result) : "f"(1 + x), "f"(magnitude(x)), "f"(fmaf(series * x, x, x)));
  return result;
#else
  return __builtin_log1pf(x);
#endif
}
GPUSCAN_INLINE double log_one_plus(double x) { return __builtin_log1p(x); }

// A sum of exponentials is kept as exp(peak) * (1 + rest): one exp a combine, one log a result.
template <class T> GPUSCAN_INLINE T merged_rest(T a_peak, T a_rest, T b_peak, T b_rest) {
  const bool a_leads = a_peak >= b_peak;
  const T distance = magnitude(a_peak - b_peak), gap = a_peak == b_peak ? T(0) : distance;
  return (a_leads ? a_rest : b_rest) + (1 + (a_leads ? b_rest : a_rest)) * exponential(-gap);
}

}  // namespace gpuscan
