// Just enough of CUDA to run the real kernels on a CPU. Blocks run one after another, and a
// block's threads are fibers that take turns at every barrier and shuffle.
#pragma once
// Unrolled and inlined, a kernel takes three times as long to build, and tests run it only briefly.
#define always_inline
#pragma GCC optimize("Og", "fp-contract=off", "wrapv")
#undef _FORTIFY_SOURCE  // it forbids jumping between stacks
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
__align__(16) unsigned char gpuscan_shared[256 * 1024];

namespace emulator {

constexpr int kMostThreads = 1024, kStackBytes = 64 * 1024;

struct Barrier {
  unsigned waiting, round;
};
struct Fiber {
  jmp_buf context;
  bool started, done;
  unsigned shuffles, sent[2];
};

inline Fiber fibers[kMostThreads];
inline Barrier block_barrier, warp_barriers[kMostThreads / 32];
inline char stacks[kMostThreads][kStackBytes];
inline jmp_buf scheduler;
inline void (*body)();
inline unsigned progress;

inline void yield() {
  if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

inline void meet(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  ++progress;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

inline void fiber_main() {
  for (;; yield()) {
    body();
    fibers[threadIdx.x].done = true;
    ++progress;
  }
}

__attribute__((noinline)) inline void resume(unsigned thread) {
  threadIdx = thread;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].started) _longjmp(fibers[thread].context, 1);
  fibers[thread].started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[thread];
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// A warp runs as far as it can before the next, in an order that alternates from block to block,
// so a missing barrier shows. Returns false on a deadlock.
inline bool run_block() {
  const unsigned warps = blockDim.x / 32;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].done = fibers[thread].shuffles = 0;
  for (;;) {
    const unsigned before_block = progress;
    bool all_done = true;
    for (unsigned n = 0; n < warps; ++n) {
      const unsigned first = 32 * (blockIdx.x % 2 ? warps - 1 - n : n);
      for (unsigned before = ~progress; before != progress;) {
        before = progress;
        for (unsigned thread = first; thread < first + 32; ++thread)
          if (!fibers[thread].done) resume(thread);
      }
      for (unsigned thread = first; thread < first + 32; ++thread) all_done &= fibers[thread].done;
    }
    if (all_done || progress == before_block) return all_done;
  }
}

}  // namespace emulator

__attribute__((noinline)) inline void __syncthreads() { emulator::meet(emulator::block_barrier, blockDim.x); }
__attribute__((noinline)) inline void __syncwarp() { emulator::meet(emulator::warp_barriers[threadIdx.x / 32], 32); }

__attribute__((noinline)) inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  const unsigned turn = emulator::fibers[threadIdx.x].shuffles++ % 2;
  emulator::fibers[threadIdx.x].sent[turn] = value;
  __syncwarp();
  return emulator::fibers[threadIdx.x / 32 * 32 + lane % 32].sent[turn];
}

__attribute__((noinline)) inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned turn = emulator::fibers[threadIdx.x].shuffles % 2;
  __shfl_sync(0, vote, 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= emulator::fibers[threadIdx.x / 32 * 32 + lane].sent[turn] << lane;
  return votes;
}

inline bool __syncthreads_or(bool vote) {
  static bool any;
  any = false, __syncthreads();
  any |= vote, __syncthreads();
  return any;
}

inline void __threadfence() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return __builtin_clz(bits); }
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline bool __all_sync(unsigned lanes, bool vote) { return !__any_sync(lanes, !vote); }
template <class T> T atomicAdd(T* at, T n) { return (*at += n) - n; }
template <class T> void atomicOr(T* at, T bits) { *at |= bits; }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

inline const char* cudaGetErrorString(cudaError_t) { return "a bad launch, a deadlock or a write past shared memory"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* at, int byte, size_t size, cudaStream_t) { return memset(at, byte, size), cudaSuccess; }

namespace emulator {

// As on a stream, launches run one at a time, and another thread's may come between any two.
struct Turn {
  static inline pthread_mutex_t stream = PTHREAD_MUTEX_INITIALIZER;
  Turn() { pthread_mutex_lock(&stream); }
  ~Turn() { pthread_mutex_unlock(&stream), usleep(1); }
};

template <class Arguments>
cudaError_t launch(void (*kernel)(Arguments, int), dim3 grid, dim3 block, void** parameters,
                   size_t shared_bytes, cudaStream_t) {
  const Turn turn;
  static struct {
    void (*kernel)(Arguments, int);
    void** parameters;
  } launch;
  launch = {kernel, parameters};
  emulator::body = [] { launch.kernel(*(Arguments*)launch.parameters[0], *(int*)launch.parameters[1]); };
  gridDim = grid, blockDim = block;
  for (blockIdx = 0; blockIdx.x < grid.x; ++blockIdx.x) {
    memset(gpuscan_shared, 0xff, shared_bytes + 4096);  // NaN in every floating type
    if (!emulator::run_block()) return cudaErrorLaunchFailure;
    for (size_t at = shared_bytes; at < shared_bytes + 4096; ++at)
      if (gpuscan_shared[at] != 0xff) return cudaErrorLaunchFailure;
  }
  return grid.x > 0 ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace emulator

// CUDA finds a kernel's parameters from its address. Here the launcher's own `Kernel` type does.
#define cudaLaunchKernel(address, ...) emulator::launch(Kernel(address), __VA_ARGS__)
