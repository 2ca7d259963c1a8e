// The few instructions that C++ cannot spell, each with a portable form.
#pragma once
#include <cuda_runtime.h>

#include "../numbers.h"

extern __shared__ __align__(16) unsigned char gpuscan_shared[];

namespace gpuscan {

// Moves in one instruction.
template <class T, int kCount> struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

#if __CUDA_ARCH__ >= 800
template <class T> constexpr bool kCopiesAsync = sizeof(T) >= 4;
#else
template <class T> constexpr bool kCopiesAsync = false;
#endif

// Global to shared memory, past the registers.
template <class T> GPUSCAN_INLINE void copy_async(T* to, const T* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(to);
  if constexpr (sizeof(T) == 16)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
                 ::"r"(address), "l"(from), "r"(int(wanted)));
  else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3;}"
                 ::"r"(address), "l"(from), "r"(int(wanted)), "n"(sizeof(T)));
#endif
}

GPUSCAN_INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

GPUSCAN_INLINE void prefetch_to_l2(const void* address) {
#ifdef __CUDA_ARCH__
#if PREFETCH_KIND == 1
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(size_t(address) & ~size_t(15)), "n"(PREFETCH_BYTES));
#elif PREFETCH_KIND == 2
  asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
#else
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
#endif
}

// Seen by, and seeing, other blocks; no ordering with other accesses.
GPUSCAN_INLINE void store_relaxed(Word* to, Word word) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
#else
  *to = word;
#endif
}

GPUSCAN_INLINE Word load_relaxed(const Word* from) {
#ifdef __CUDA_ARCH__
  Word word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
#else
  return *static_cast<const volatile Word*>(from);
#endif
}

// Any value as 32-bit pieces, the unit of shuffles and of published totals.
template <class T> struct Pieces {
  static constexpr int kCount = (sizeof(T) + 3) / 4;
  unsigned at[kCount] = {};

  Pieces() = default;
  GPUSCAN_INLINE explicit Pieces(T value) { memcpy(at, &value, sizeof value); }
  GPUSCAN_INLINE T value() const { return bit_cast<T>(*this); }
};

}  // namespace gpuscan
