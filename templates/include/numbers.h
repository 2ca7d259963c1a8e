// Element types and casts that give the same bits on the CPU and the GPU.
#pragma once
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define GPUSCAN_INLINE __device__ __forceinline__
#define GPUSCAN_OUTLINED __device__ __noinline__
#define GPUSCAN_CONSTEXPR __host__ __device__ constexpr
#else
#define GPUSCAN_INLINE inline __attribute__((always_inline))
#define GPUSCAN_OUTLINED __attribute__((noinline))
#define GPUSCAN_CONSTEXPR constexpr
#endif

#define GPUSCAN_INLINE_LAMBDA __attribute__((always_inline))
#define GPUSCAN_EXPORT extern "C" __attribute__((visibility("default")))

namespace gpuscan {

using Index = int64_t;
using Word = unsigned long long;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B> struct Chosen { using Type = A; };
template <class A, class B> struct Chosen<false, A, B> { using Type = B; };
template <bool kFirst, class A, class B> using Either = typename Chosen<kFirst, A, B>::Type;

template <class A, class B> GPUSCAN_CONSTEXPR auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> GPUSCAN_CONSTEXPR auto max(A a, B b) { return a < b ? b : a; }
constexpr Index covering(Index whole, Index part) { return (whole + part - 1) / part; }
GPUSCAN_CONSTEXPR Index power_of_two_below(Index n) { return n > 1 ? 2 * power_of_two_below(n / 2) : 1; }

template <class To, class From> GPUSCAN_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The 16-bit floats only store; arithmetic is in float. CUDA's own types would tie the CPU build
// to the toolkit and slow every compilation.
struct BFloat16 {
  uint16_t bits;

  GPUSCAN_INLINE float value() const { return bit_cast<float>(uint32_t(bits) << 16); }

  static GPUSCAN_INLINE BFloat16 nearest(float x) {
    BFloat16 result;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
    const uint32_t wide = bit_cast<uint32_t>(x != x ? bit_cast<float>(0x7fff0000) : x);
    result.bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    return result;
  }
};

struct Half {
  uint16_t bits;

  GPUSCAN_INLINE float value() const {
#ifdef __CUDA_ARCH__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
#else
    const uint32_t wide = uint32_t(bits) << 16;
    const int32_t size = (wide & 0x7fff0000) >> 3;
    // Read as a normal number, a subnormal one is halfway between its true value and 2^-14.
    const float as_normal = bit_cast<float>(size + (112 << 23)), as_subnormal = as_normal + as_normal - 0x1p-14f;
    const uint32_t magnitude = bit_cast<uint32_t>(as_subnormal < as_normal ? as_subnormal : as_normal);
    const uint32_t if_not_finite = -uint32_t(size >= 31 << 23) & 0x7f800000;
    return bit_cast<float>((wide & 0x80000000) | magnitude | if_not_finite);
#endif
  }

  static GPUSCAN_INLINE Half nearest(float x) {
    Half result;
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
    const uint32_t wide = bit_cast<uint32_t>(x), size = wide & 0x7fffffff;
    const float magnitude = bit_cast<float>(size);
    // Floats just above 0.5 are as far apart as subnormal halves, so the addition rounds for us.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff;
    const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t rounded = magnitude < 0x1p-14f ? subnormal : min(normal, 0x7c00u);
    result.bits = x != x ? 0x7fff : (wide >> 16 & 0x8000) | rounded;
#endif
    return result;
  }
};

template <class T> constexpr bool kIs16BitFloat = kSame<T, Half> || kSame<T, BFloat16>;
template <class T> constexpr bool kIsFloat = kIs16BitFloat<T> || kSame<T, float> || kSame<T, double>;

template <class T> GPUSCAN_INLINE auto widen(T x) {
  if constexpr (kIs16BitFloat<T>) return x.value();
  else return x;
}

// Follows Tensor.to.
template <class To, class From> GPUSCAN_INLINE To cast(From x) {
  if constexpr (kSame<To, From>) return x;
  else if constexpr (kIs16BitFloat<To>) return To::nearest(float(widen(x)));
  else if constexpr (kSame<From, bool> && kIsFloat<To>) return x ? To(1) : To(0);  // GCC vectorises only this form
  else if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool> && sizeof(To) < 4)
    return To(int64_t(widen(x)));
  else return To(widen(x));
}

// Both are worked out first, so it needs no branch.
template <class T> GPUSCAN_INLINE T chosen(bool is_first, T first, T second) {
  if constexpr (kIs16BitFloat<T>) return {chosen(is_first, first.bits, second.bits)};
  else return is_first ? first : second;
}

// A bool's byte. Written as `!= 0` it takes a GPU two instructions, and the compiler turns a
// plain minimum into that.
GPUSCAN_INLINE unsigned zero_or_one(unsigned byte) {
#ifdef __CUDA_ARCH__
  asm("min.u32 %0, %0, 1;" : "+r"(byte));
  __builtin_assume(byte <= 1);
  return byte;
#else
  return byte != 0;
#endif
}

// An element of several real components: a complex number, or a small matrix.
template <class T, int kCount> struct Pack {
  T at[kCount];
};

template <class To, class T> GPUSCAN_INLINE To component_of(T element, int) {
  if constexpr (kSame<To, bool>) return zero_or_one(element);
  else return widen(element);
}

template <class To, class T, int kCount> GPUSCAN_INLINE To component_of(const Pack<T, kCount>& element, int n) {
  return component_of<To>(element.at[n], 0);
}

template <class T> struct ComponentOf { using Type = T; };
template <class T, int kCount> struct ComponentOf<Pack<T, kCount>> { using Type = T; };

template <class T, class... Components> GPUSCAN_INLINE T from_components(Components... components) {
  return {cast<typename ComponentOf<T>::Type>(components)...};
}

GPUSCAN_INLINE double infinity() { return bit_cast<double>(0x7ffull << 52); }
GPUSCAN_INLINE double not_a_number() { return bit_cast<double>(0xfffull << 51); }

}  // namespace gpuscan
