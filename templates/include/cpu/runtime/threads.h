// Runs work on torch's own OpenMP threads, so that the two never compete for cores.
#pragma once
#include <pthread.h>
#include <stdlib.h>

#include "../interface.h"

namespace gpuscan::cpu {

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

// Up to a few MB, which is too much for some stacks. It is kept until the thread ends.
inline char* thread_memory(size_t bytes) {
  static thread_local struct Kept {
    void* memory = nullptr;
    size_t bytes = 0;
    ~Kept() { free(memory); }
  } kept;
  if (kept.bytes < bytes) {
    free(kept.memory);
    kept.memory = aligned_alloc(kCacheLine, bytes), kept.bytes = kept.memory ? bytes : 0;
  }
  return static_cast<char*>(kept.memory);
}

// Waking a thread must cost little beside its share. After a fork, threads have to be started.
inline int threads_for(const Runtime& runtime, Index elements) {
  const Index least = runtime.is_forked ? 1 << 19 : 1 << 15;
  return runtime.run_on_threads && elements >= 2 * least ? min(runtime.thread_count(), elements / least) : 1;
}

// It may run on more threads than are asked for, or on fewer.
inline void run_on_threads(const Runtime& runtime, void (*work)(void*), void* argument, int threads) {
  if (threads == 1) return work(argument);
  // OpenMP ends the threads that a smaller team leaves out, and torch would have to start them again.
  if (!runtime.is_forked) return runtime.run_on_threads(work, argument, 0, 0);
  // It would wait for ever on threads that the fork left behind. A new thread gets a team of its own.
  auto lead = [&] { runtime.run_on_threads(work, argument, threads, 0); };
  auto start = [](void* given) -> void* { return (*static_cast<decltype(lead)*>(given))(), nullptr; };
  pthread_t leader;
  if (pthread_create(&leader, nullptr, start, &lead) == 0) pthread_join(leader, nullptr);
  else work(argument);
}

}  // namespace gpuscan::cpu
