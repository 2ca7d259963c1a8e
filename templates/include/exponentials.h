// Forms of exp and log1p that have no branch, and so vectorise on a CPU. The quick ones serve sums
// of exponentials; on a GPU, each is about one instruction in float.
#pragma once
#include "numbers.h"

#ifdef __CUDACC__
#define GPUSCAN_COEFFICIENTS static __constant__ double  // there, each takes no instruction of its own
#else
#define GPUSCAN_COEFFICIENTS constexpr double
#endif

namespace gpuscan::math {

// Chebyshev fits, lowest power first, of (exp(r) - 1 - r) / r^2 and of (2 atanh(s) / s - 2) / s^2
// in s^2. A float needs only the first terms.
GPUSCAN_COEFFICIENTS kExpSeries[] = {
    0.5000000000000001, 0.16666666666666669, 0.041666666666623824, 0.008333333333330039,
    0.0013888888917367081, 0.00019841269863171557, 2.4801521057868204e-05, 2.7557268276905696e-06,
    2.7620201591031547e-07, 2.5100472505694996e-08};
GPUSCAN_COEFFICIENTS kAtanhSeries[] = {
    0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496,
    0.1818289243253687, 0.15331611722055008, 0.14617807153417325};
// ln 2 is in two parts, of which the first has so few bits that its multiples are exact.
GPUSCAN_COEFFICIENTS kLn2[] = {0x1.62e4p-1, 0x1.7f7d1cf79abcap-20}, kLog2e = 0x1.71547652b82fep0;

// Not every CPU can fuse it, and they must all agree.
template <class T> GPUSCAN_INLINE T multiply_add(T a, T b, T c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <int kTerms, class T> GPUSCAN_INLINE T polynomial(const double* series, T x) {
  if constexpr (kTerms == 1) return *series;
  else return multiply_add<T>(polynomial<kTerms - 1>(series + 1, x), x, *series);
}

template <class T> struct Exponent {
  using Bits = Either<kSame<T, float>, uint32_t, Word>;
  static constexpr int kShift = kSame<T, float> ? 23 : 52, kBias = kSame<T, float> ? 127 : 1023;

  static GPUSCAN_INLINE T power_of_two(Bits n) { return bit_cast<T>((n + kBias) << kShift); }
};

// exp(x) = series * 2^n.
template <class T> struct Exponential {
  T series;
  typename Exponent<T>::Bits n;

  GPUSCAN_INLINE explicit Exponential(T x) {
    // x = n ln 2 + r. Adding kRounder rounds n, and leaves it in the low bits.
    constexpr T kRounder = kSame<T, float> ? 0x1.8p23 : 0x1.8p52;
    const T shifted = multiply_add<T>(x, kLog2e, kRounder), whole = shifted - kRounder;
    const T r = multiply_add<T>(-whole, kLn2[1], multiply_add<T>(-whole, kLn2[0], x));
    series = multiply_add<T>(multiply_add<T>(polynomial<kSame<T, float> ? 6 : 10>(kExpSeries, r), r, 1), r, 1);
    n = bit_cast<decltype(n)>(shifted) - bit_cast<decltype(n)>(kRounder);
  }
};

// For x <= 80. Its error grows with |x|, but a term that far below the peak weighs nothing.
template <class T> GPUSCAN_INLINE T quick_exp(T x) {
  constexpr bool kFloat = kSame<T, float>;
#ifdef __CUDA_ARCH__
  if constexpr (kFloat) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
  }
#endif
  const Exponential<T> parts(x);
  const T result = parts.series * Exponent<T>::power_of_two(parts.n);
  return x < (kFloat ? -87 : -708) ? T(0) : result;
}

// For any x, to about one rounding. 2^n comes in halves, so the result can overflow or be denormal.
template <class T> GPUSCAN_INLINE T branchless_exp(T x) {
  constexpr T kFarthest = kSame<T, float> ? 110 : 750;
  const Exponential<T> parts(min(max(x, -kFarthest), kFarthest));
  const int n = parts.n, half = n >> 1;
  return parts.series * Exponent<T>::power_of_two(half) * Exponent<T>::power_of_two(n - half);
}

// For any x. It gives 0 where the result would be denormal.
template <class T> GPUSCAN_INLINE T quick_exp2(T x) {
  constexpr bool kFloat = kSame<T, float>;
#ifdef __CUDA_ARCH__
  if constexpr (kFloat) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  // x = n + f, where n is whole and is added to the exponent of 2^f. The largest n gives infinity.
  using Bits = typename Exponent<T>::Bits;
  constexpr T kRounder = kFloat ? 0x1.8p23 : 0x1.8p52, kBias = Exponent<T>::kBias;
  const T within = min(x, kBias + 1), shifted = within + kRounder;
  const T r = (within - (shifted - kRounder)) * T(0x1.62e42fefa39efp-1);
  const T series = multiply_add<T>(multiply_add<T>(polynomial<kFloat ? 6 : 10>(kExpSeries, r), r, 1), r, 1);
  const T result = bit_cast<T>(bit_cast<Bits>(series) + (bit_cast<Bits>(shifted) << Exponent<T>::kShift));
  const T zero_or_nan = x < 0 ? T(0) : x;
  return x >= 1 - kBias ? result : zero_or_nan;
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

template <class T> GPUSCAN_INLINE T quick_sigmoid(T x) { return quick_reciprocal(1 + quick_exp2(x * T(-0x1.71547652b82fep0))); }

// For x near 2.
template <class T> GPUSCAN_INLINE T branchless_reciprocal(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (kSame<T, double>) {
    double guess;
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(x));
    const double error = fma(-x, guess, 1.0);
    return fma(fma(error, error, error), guess, guess);
  }
#endif
  return 1 / x;
}

// Below 0 only its absolute error is small. Beyond 2^100 it may give NaN.
template <class T> GPUSCAN_INLINE T quick_log1p(T x) {
  constexpr bool kFloat = kSame<T, float>;
#ifdef __CUDA_ARCH__
  if constexpr (kFloat) {
    // log1pf would be a third of the kernel. The hardware's log is good from 1.5 up; below that, a
    // minimax polynomial with a relative error of 3e-8. The compiler would branch between them.
    // Compared as unsigned bits, x is below 0.5 only if it is not negative.
    const float high = fmaf(fmaf(0.0393423215f, x, -0.114779212f), x, 0.185177192f);
    const float series = fmaf(fmaf(fmaf(high, x, -0.247719824f), x, 0.333166838f), x, -0.499995887f);
    float result;
    asm("{.reg .pred p; lg2.approx.ftz.f32 %0, %1; mul.f32 %0, %0, 0.693147181;"
        "setp.lt.u32 p, %2, 0x3f000000; selp.f32 %0, %3, %0, p;}"
        : "=&f"(result) : "f"(1 + x), "r"(bit_cast<uint32_t>(x)), "f"(fmaf(series * x, x, x)));
    return result;
  }
#endif
  // 1 + x = 2^n (1 + f), with 1 + f between the roots of 1/2 and 2; log(1 + f) = 2 atanh(f / (2 + f)).
  const T whole = 1 + x;
  const int high_word = bit_cast<typename Exponent<T>::Bits>(whole) >> (kFloat ? 0 : 32);
  const int n = kFloat ? (high_word - 0x3f3504f3) >> 23 : (high_word - 0x3fe6a09e) >> 20;
  const T scaled = whole * Exponent<T>::power_of_two(-n) - 1, f = n == 0 ? x : scaled;
  const T s = f * branchless_reciprocal(2 + f), square = s * s;
  const T near_one = multiply_add(s, multiply_add(square, polynomial<kFloat ? 4 : 7>(kAtanhSeries, square), -f), f);
  const T result = multiply_add<T>(n, 0x1.62e42fefa39efp-1, near_one);
  constexpr unsigned kHighWordOfLargest = kFloat ? 0x7e000000 : 0x7fc00000;  // whose 2^-n is normal
  const T outside = whole == 0 ? T(-infinity()) : T(not_a_number());
  return unsigned(high_word) - 1 < kHighWordOfLargest ? result : outside;
}

}  // namespace gpuscan::math
