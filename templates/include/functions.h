// What an operator's expressions call. gpuscan/expressions/printer.py writes the calls.
#pragma once
#include "numbers.h"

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
GPUSCAN_FROM_LIBM(exp, exp) GPUSCAN_FROM_LIBM(expm1, expm1) GPUSCAN_FROM_LIBM(log, log)
GPUSCAN_FROM_LIBM(log1p, log1p) GPUSCAN_FROM_LIBM(sin, sin) GPUSCAN_FROM_LIBM(cos, cos)
GPUSCAN_FROM_LIBM(tanh, tanh) GPUSCAN_FROM_LIBM(atan2, atan2) GPUSCAN_FROM_LIBM(erf, erf)
GPUSCAN_FROM_LIBM(copysign, copysign)
GPUSCAN_FROM_LIBM(float_abs, fabs) GPUSCAN_FROM_LIBM(float_mod, fmod) GPUSCAN_FROM_LIBM(float_pow, pow)
#undef GPUSCAN_FROM_LIBM
#undef GPUSCAN_LIBM

template <class T> constexpr bool kIsSigned = T(-1) < T(0);

template <class T> GPUSCAN_INLINE T abs(T x) {
  if constexpr (kIsFloat<T>) return float_abs(x);
  else return kIsSigned<T> && x < T(0) ? T(-x) : x;
}

template <class T> GPUSCAN_INLINE bool isfinite(T x) { return abs(x) < T(infinity()); }

// A product in which 0 wins over an infinity or a NaN.
template <class T> GPUSCAN_INLINE T scale(T a, T b) { return (a == 0) | (b == 0) ? T(0) : a * b; }

// A NaN outranks every number, as in torch.
template <bool kMax, class T> GPUSCAN_INLINE T extreme(T a, T b) {
  if constexpr (kSame<T, float>) {
    // One instruction instead of three. It ranks +0 above -0, so the portable form does too.
#if __CUDA_ARCH__ >= 800
    if constexpr (kMax) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    if (a == b) return bool(bit_cast<uint32_t>(a) >> 31) == kMax ? b : a;
#endif
  }
  return (kMax ? a >= b : a <= b) | (a != a) ? a : b;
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
  if constexpr (kIsFloat<T>) return b == 0 ? a / b : round((a - rest) / b) - has_other_sign(rest, b);
  else return b == 0 ? T(0) : kIsSigned<T> && b == T(-1) ? T(-a) : T(a / b - has_other_sign(rest, b));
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

// The quick forms serve sums of exponentials. On a GPU, each is about one instruction in float,
// and in double has no branch.

#ifdef __CUDACC__
// Chebyshev fits, highest power first, of (exp(r) - 1 - r) / r^2 and of (2 atanh(s) / s - 2) / s^2
// in s^2. From constant memory, a coefficient takes no instruction of its own.
static __constant__ double kExpSeries[] = {
    2.5100472505694996e-08, 2.7620201591031547e-07, 2.7557268276905696e-06, 2.4801521057868204e-05,
    0.00019841269863171557, 0.0013888888917367081, 0.008333333333330039, 0.041666666666623824,
    0.16666666666666669, 0.5000000000000001};
static __constant__ double kAtanhSeries[] = {
    0.14617807153417325, 0.15331611722055008, 0.1818289243253687, 0.22222211089379496,
    0.28571428626253836, 0.3999999999989889, 0.666666666666667};
static __constant__ double kLn2[] = {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56}, kLog2e = 0x1.71547652b82fep0;

template <int kCount> GPUSCAN_INLINE double polynomial(const double (&series)[kCount], double x) {
  double sum = series[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sum = fma(sum, x, series[i]);
  return sum;
}
#endif

// For x <= 0. Its error grows with -x, but a term that far below the peak weighs nothing.
template <class T> GPUSCAN_INLINE T quick_exp(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (kSame<T, float>) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
  } else {
    // x = n ln 2 + r. Adding 1.5 * 2^52 rounds n, and leaves it in the low bits.
    const double shifted = fma(x, kLog2e, 0x1.8p52), n = shifted - 0x1.8p52;
    const double r = fma(-n, kLn2[1], fma(-n, kLn2[0], x));
    const double power = __hiloint2double((__double2loint(shifted) + 1023) << 20, 0);
    const double result = fma(fma(polynomial(kExpSeries, r), r, 1.0), r, 1.0) * power;
    return x < -708.0 ? 0.0 : result;
  }
#else
  return exp(x);
#endif
}

template <class T> GPUSCAN_INLINE T quick_reciprocal(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (kSame<T, float>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

// For x >= 0, or -1.
template <class T> GPUSCAN_INLINE T quick_log1p(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (kSame<T, float>) {
    // log1pf would be a third of the kernel. The hardware's log is good from 1.5 up; below that, a
    // minimax polynomial with a relative error of 3e-8. The compiler would branch between them.
    const float high = fmaf(fmaf(0.0393423215f, x, -0.114779212f), x, 0.185177192f);
    const float series = fmaf(fmaf(fmaf(high, x, -0.247719824f), x, 0.333166838f), x, -0.499995887f);
    float result;
    asm("{.reg .pred p; lg2.approx.ftz.f32 %0, %1; mul.f32 %0, %0, 0.693147181;"
        "setp.lt.f32 p, %2, 0.5; selp.f32 %0, %3, %0, p;}"
        : "=&f"(result) : "f"(1 + x), "f"(abs(x)), "f"(fmaf(series * x, x, x)));
    return result;
  } else {
    // 1 + x = 2^n (1 + f), with 1 + f between the roots of 1/2 and 2; log(1 + f) = 2 atanh(f / (2 + f)).
    const double whole = 1 + x;
    const int n = (__double2hiint(whole) - 0x3fe6a09e) >> 20;
    const double f = n == 0 ? x : whole * __hiloint2double((1023 - n) << 20, 0) - 1;
    double guess;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(2 + f));
    const double error = fma(-(2 + f), guess, 1.0);
    const double s = f * fma(fma(error, error, error), guess, guess), square = s * s;
    const double near_one = fma(s, fma(square, polynomial(kAtanhSeries, square), -f), f);
    const double result = fma(double(n), kLn2[0], near_one);
    return whole == 0 ? -infinity() : result;
  }
#else
  return log1p(x);
#endif
}

template <class T> GPUSCAN_INLINE T logaddexp(T a, T b) {
  return maximum(a, b) + quick_log1p(quick_exp(a == b ? T(0) : -abs(a - b)));
}

}  // namespace gpuscan::math
