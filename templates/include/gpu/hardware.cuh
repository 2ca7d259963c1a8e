// The few instructions that C++ cannot spell, each with a portable form.
#pragma once
#include <cuda_runtime.h>

#include "../vectors.h"

#ifdef __CUDA_ARCH__
#define GPUSCAN_ASSUME __builtin_assume
#else
#define GPUSCAN_ASSUME(condition)
#endif

extern __shared__ __align__(16) unsigned char gpuscan_shared[];

namespace gpuscan {

template <int kCount> using Bytes = Vector<Either<kCount % 4 == 0, unsigned, unsigned char>, kCount % 4 ? kCount : kCount / 4>;

// Unlike `high << 32 | low`, it keeps `high` intact where `low` holds a struct's padding. ptxas takes
// an undefined byte to need no mask, so the rest of its register would spill upwards.
GPUSCAN_INLINE Word paired(unsigned low, unsigned high) {
#ifdef __CUDA_ARCH__
  Word pair;
  asm("mov.b64 %0, {%1, %2};" : "=l"(pair) : "r"(low), "r"(high));
  return pair;
#else
  return Word(high) << 32 | low;
#endif
}

// The low word of the pair, shifted down by fewer than 32 bits.
GPUSCAN_INLINE unsigned shifted_down(unsigned low, unsigned high, unsigned bits) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, bits);
#else
  return paired(low, high) >> bits;
#endif
}

// Keeps the compiler from folding constants into a value that many addresses share.
GPUSCAN_INLINE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

template <class T> GPUSCAN_INLINE T* opaque(T* in_global) {
#ifdef __CUDA_ARCH__
  // As bytes, since nvcc 13.0 fails on __isGlobal of a pointer to a struct of bytes.
  char* bytes = (char*)in_global;
  asm("" : "+l"(bytes));
  __builtin_assume(__isGlobal(bytes));
  in_global = (T*)bytes;
#endif
  return in_global;
}

// Left to itself the compiler branches round a guarded store, and may split a vector.
template <class T> GPUSCAN_INLINE void store_if(bool wanted, T* to, T value) {
#ifdef __CUDA_ARCH__
#define GPUSCAN_STORE(text, ...) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." text ";}" ::"r"(int(wanted)), "l"(to), __VA_ARGS__)
  unsigned at[4] = {};
  memcpy(at, &value, sizeof value);
  if constexpr (sizeof(T) == 16)
    GPUSCAN_STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
  if constexpr (sizeof(T) == 8) GPUSCAN_STORE("v2.b32 [%1], {%2, %3}", "r"(at[0]), "r"(at[1]));
  if constexpr (sizeof(T) == 4) GPUSCAN_STORE("b32 [%1], %2", "r"(at[0]));
  if constexpr (sizeof(T) == 2) GPUSCAN_STORE("b16 [%1], %2", "r"(at[0]));
  if constexpr (sizeof(T) == 1) GPUSCAN_STORE("b8 [%1], %2", "r"(at[0]));
#undef GPUSCAN_STORE
#else
  if (wanted) *to = value;
#endif
}

#if __CUDA_ARCH__ >= 800
template <class T> constexpr bool kCopiesAsync = sizeof(T) >= 4;
#else
template <class T> constexpr bool kCopiesAsync = false;
#endif

// Global to shared memory, past the registers. With kWholeLine, L2 fetches the rest of the cache line too.
// Turn kSkipsL1 off unless the lanes take whole sectors between them.
template <bool kWholeLine = false, bool kSkipsL1 = true, class T> GPUSCAN_INLINE void copy_async(T* to, const T* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
#define GPUSCAN_COPY(kind) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async." kind " [%0], [%1], %3;}" \
               ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(int(wanted)), "n"(sizeof(T)))
  if constexpr (sizeof(T) == 16 && kSkipsL1 && kWholeLine) GPUSCAN_COPY("cg.shared.global.L2::128B");
  else if constexpr (sizeof(T) == 16 && kSkipsL1) GPUSCAN_COPY("cg.shared.global");
  else if constexpr (kWholeLine) GPUSCAN_COPY("ca.shared.global.L2::128B");
  else GPUSCAN_COPY("ca.shared.global");
#undef GPUSCAN_COPY
#else
  if (wanted) *to = *from;
#endif
}

GPUSCAN_INLINE void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#else
  asm volatile("" ::: "memory");
#endif
}

// Until only the thread's latest kPending groups may still be on their way.
template <int kPending> GPUSCAN_INLINE void await_groups_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// `copy_async` with L2's evict-first policy; the whole warp must call it. Given the hint, ptxas 13.0 makes
// an illegal instruction if it can keep part of the shared address in a uniform register. It cannot
// see through a shuffle, so each lane sends the address to itself.
template <class T> GPUSCAN_INLINE void copy_async_evict_first(T* to, const T* from, bool wanted) {
  static_assert(sizeof(T) == 16);
#if __CUDA_ARCH__ >= 800
  Word policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  const unsigned address = __shfl_sync(0xffffffffu, unsigned(__cvta_generic_to_shared(to)), threadIdx.x);
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %3;}"
               ::"r"(address), "l"(from), "r"(int(wanted)), "l"(policy));
#else
  if (wanted) *to = *from;
#endif
}

// A load into registers that may use that policy.
template <class T>
GPUSCAN_INLINE void load_streaming(T& to, const T* from, bool wanted, [[maybe_unused]] bool evicts_first) {
  static_assert(sizeof(T) == 16);
#if __CUDA_ARCH__ >= 800
  Word first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0; createpolicy.fractional.L2::evict_normal.b64 %1;"
      : "=l"(first), "=l"(normal));
  unsigned at[4];
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6;}"
               : "=r"(at[0]), "=r"(at[1]), "=r"(at[2]), "=r"(at[3])
               : "l"(from), "r"(int(wanted)), "l"(evicts_first ? first : normal));
  memcpy(&to, at, sizeof to);
#else
  if (wanted) to = *from;
#endif
}

// Of memory that the kernel never writes, so the load may be moved ahead of any store.
template <class T> GPUSCAN_INLINE T load_read_only(const void* from) {
  T value;
#ifdef __CUDA_ARCH__
  constexpr int kUnit = alignment_of(sizeof(T));
  using Small = Either<kUnit == 4, unsigned, Either<kUnit == 2, unsigned short, unsigned char>>;
  using Unit = Either<kUnit == 16, uint4, Either<kUnit == 8, uint2, Small>>;
  Unit units[sizeof(T) / kUnit];
#pragma unroll
  for (int n = 0; n < sizeof(T) / kUnit; ++n) units[n] = __ldg(static_cast<const Unit*>(from) + n);
  from = units;
#endif
  memcpy(&value, from, sizeof value);
  return value;
}

GPUSCAN_INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

GPUSCAN_INLINE void prefetch_to_l2(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// From sm_90, a kernel may start early, and run until it needs the results of the one in front.
GPUSCAN_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

GPUSCAN_INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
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

GPUSCAN_INLINE void load_relaxed_if(bool wanted, Word& word, const Word* from) {
#ifdef __CUDA_ARCH__
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.u64 %0, [%1];}"
               : "+l"(word) : "l"(from), "r"(int(wanted)) : "memory");
#else
  if (wanted) word = __ldcv(from);
#endif
}

// The same for an aligned pair, in one request. Each word is atomic, but the pair is not.
GPUSCAN_INLINE void store_relaxed(Word* to, Word first, Word second) {
#ifdef __CUDA_ARCH__
  asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(first), "l"(second) : "memory");
#else
  to[0] = first, to[1] = second;
#endif
}

GPUSCAN_INLINE void load_relaxed_if(bool wanted, Word& first, Word& second, const Word* from) {
#ifdef __CUDA_ARCH__
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];}"
               : "+l"(first), "+l"(second) : "l"(from), "r"(int(wanted)) : "memory");
#else
  load_relaxed_if(wanted, first, from), load_relaxed_if(wanted, second, from + 1);
#endif
}

// Any value as 32-bit words, the unit of shuffles and of published totals.
template <class T> struct Words32 {
  static constexpr int kCount = (sizeof(T) + 3) / 4;
  unsigned at[kCount] = {};

  Words32() = default;
  GPUSCAN_INLINE explicit Words32(T value) { memcpy(at, &value, sizeof value); }
  GPUSCAN_INLINE T value() const { return bit_cast<T>(*this); }
};

template <class T> GPUSCAN_INLINE T from_lane(T value, int lane) {
  Words32<T> words32(value);
#pragma unroll
  for (unsigned& word : words32.at) word = __shfl_sync(0xffffffffu, word, lane);
  return words32.value();
}

// From the lane whose number differs in these bits.
template <class T> GPUSCAN_INLINE T from_partner(T value, int bits) {
  Words32<T> words32(value);
#pragma unroll
  for (unsigned& word : words32.at) word = __shfl_xor_sync(0xffffffffu, word, bits);
  return words32.value();
}

GPUSCAN_INLINE Index grid_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
GPUSCAN_INLINE Index grid_threads() { return Index(gridDim.x) * blockDim.x; }

}  // namespace gpuscan
