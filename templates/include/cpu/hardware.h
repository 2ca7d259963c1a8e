// What C++ cannot spell: promises to the vectoriser, and the processor's arithmetic mode.
#pragma once

#ifdef __clang__
#define GPUSCAN_VECTORISED _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#else
// GCC makes branches of selects, and then cannot vectorise them. The last two options repeat the
// command line, which older versions forget at this pragma.
#pragma GCC optimize("no-tree-sink", "no-thread-jumps", "no-tree-pre", "vect-cost-model=dynamic", "no-trapping-math", "fp-contract=off", "wrapv")
#define GPUSCAN_VECTORISED _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif
#define GPUSCAN_INLINE_LAMBDA __attribute__((always_inline))

#include "../numbers.h"

namespace gpuscan {

constexpr int kCacheLine = 64;

// IEEE arithmetic for as long as it lives, whatever torch.set_flush_denormal has asked for.
struct DefaultArithmetic {
#if defined(__x86_64__)
  const unsigned before = __builtin_ia32_stmxcsr();
  DefaultArithmetic() { __builtin_ia32_ldmxcsr(0x1f80); }
  ~DefaultArithmetic() { __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
  Word before;
  DefaultArithmetic() { asm volatile("mrs %0, fpcr; msr fpcr, xzr" : "=r"(before)::"memory"); }
  ~DefaultArithmetic() { asm volatile("msr fpcr, %0" ::"r"(before) : "memory"); }
#endif
};

}  // namespace gpuscan
