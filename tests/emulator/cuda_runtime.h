// Just enough of CUDA to run the real kernels on a CPU. A block's threads are fibers that take
// turns at every barrier and shuffle, and a few blocks take turns whenever one waits for another.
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

#define __CUDA_ARCH_LIST__ 900  // for its launches; kernels take their portable forms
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

constexpr int kResidentBlocks = 3, kLargestCluster = 8, kMostThreads = 1024, kStackBytes = 64 * 1024;
constexpr int kGuardBytes = 4096;  // past a block's shared memory, to catch a stray write
constexpr int kMostIdleRounds = 10000;

struct Barrier {
  unsigned waiting, round;
};
struct Fiber {
  jmp_buf context;
  bool started, done, is_paused;
  unsigned shuffles, sent[2];
};
struct Block {
  unsigned index;
  Fiber fibers[kMostThreads];
  Barrier barrier, warp_barriers[kMostThreads / 32];
  bool any_vote;
  unsigned char shared[sizeof gpuscan_shared];  // while another block has its turn
  char stacks[kMostThreads][kStackBytes];
};

inline Block blocks[kLargestCluster], *block;
inline jmp_buf scheduler;
inline void (*body)();
inline unsigned progress, idle_rounds, tag;
inline long failed_polls;

inline Fiber& own_fiber() { return block->fibers[threadIdx.x]; }

inline void yield() {
  if (!_setjmp(own_fiber().context)) _longjmp(scheduler, 1);
}

// Until the other blocks have had a turn.
inline void pause() { own_fiber().is_paused = true, yield(); }

inline void meet(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  ++progress;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

inline void fiber_main() {
  for (;; yield()) {
    body();
    own_fiber().done = true;
    ++progress;
  }
}

__attribute__((noinline)) inline void resume(unsigned thread) {
  threadIdx = thread;
  if (_setjmp(scheduler)) return;
  if (own_fiber().started) _longjmp(own_fiber().context, 1);
  own_fiber().started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = block->stacks[threadIdx.x];
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Runs the block until its threads have ended, paused or stuck. Returns whether they have ended.
// A warp runs as far as it can before the next, in an order that alternates from block to block,
// so a missing barrier shows.
inline bool take_turn() {
  const unsigned warps = blockDim.x / 32;
  Fiber* const fibers = block->fibers;
  blockIdx = block->index;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].is_paused = false;
  for (;;) {
    const unsigned before_block = progress;
    bool all_done = true;
    for (unsigned n = 0; n < warps; ++n) {
      const unsigned first = 32 * (blockIdx.x % 2 ? warps - 1 - n : n);
      for (unsigned before = ~progress; before != progress;) {
        before = progress;
        for (unsigned thread = first; thread < first + 32; ++thread)
          if (!fibers[thread].done && !fibers[thread].is_paused) resume(thread);
      }
      for (unsigned thread = first; thread < first + 32; ++thread) all_done &= fibers[thread].done;
    }
    if (all_done || progress == before_block) return all_done;
  }
}

// Blocks start in order, a few at a time. The last to start runs first, and in later rounds the last
// to claim a tile does, so it finds that those in front have not yet published.
// A cluster runs alone. Returns false on a deadlock, or a write past shared memory.
inline bool run_grid(size_t shared_bytes, unsigned cluster_size) {
  const unsigned resident = cluster_size ? cluster_size : kResidentBlocks;
  if (resident > kLargestCluster || (cluster_size && gridDim.x % cluster_size)) return false;
  const size_t kept_bytes = shared_bytes + kGuardBytes;
  for (unsigned first = 0; first < gridDim.x; first += resident) {
    const int count = gridDim.x - first < resident ? gridDim.x - first : resident;
    for (block = blocks; block < blocks + count; ++block) {
      block->index = first + (block - blocks);
      memset(block->shared, 0xff, kept_bytes);  // NaN in every floating type
      for (unsigned thread = 0; thread < blockDim.x; ++thread) block->fibers[thread].done = block->fibers[thread].shuffles = 0;
    }
    idle_rounds = 0;
    for (int round = 0, running = count; running > 0; ++round) {
      if (++idle_rounds > kMostIdleRounds) return false;
      running = 0;
      for (int n = 0; n < count; ++n) {
        block = blocks + (round % 2 ? n : count - 1 - n);
        memcpy(gpuscan_shared, block->shared, kept_bytes);
        running += !take_turn();
        memcpy(block->shared, gpuscan_shared, kept_bytes);
      }
    }
    for (block = blocks; block < blocks + count; ++block)
      for (size_t at = shared_bytes; at < kept_bytes; ++at)
        if (block->shared[at] != 0xff) return false;
  }
  return gridDim.x > 0;
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) long emulator_failed_polls() { return emulator::failed_polls; }

__attribute__((noinline)) inline void __syncthreads() { emulator::meet(emulator::block->barrier, blockDim.x); }
__attribute__((noinline)) inline void __syncwarp() { emulator::meet(emulator::block->warp_barriers[threadIdx.x / 32], 32); }

__attribute__((noinline)) inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  const unsigned turn = emulator::own_fiber().shuffles++ % 2;
  emulator::own_fiber().sent[turn] = value;
  __syncwarp();
  return emulator::block->fibers[threadIdx.x / 32 * 32 + lane % 32].sent[turn];
}

inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int bits) { return __shfl_sync(lanes, value, threadIdx.x ^ bits); }

__attribute__((noinline)) inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned turn = emulator::own_fiber().shuffles % 2;
  __shfl_sync(0, vote, 0);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= emulator::block->fibers[threadIdx.x / 32 * 32 + lane].sent[turn] << lane;
  return votes;
}

inline bool __syncthreads_or(bool vote) {
  bool& any = emulator::block->any_vote;
  any = false, __syncthreads();
  any |= vote, __syncthreads();
  return any;
}

// A poll. If the word is not yet of this call, the other blocks run before the stale word is returned.
__attribute__((noinline)) inline unsigned long long __ldcv(const unsigned long long* from) {
  const unsigned long long word = *from;
  if (word >> 32 != emulator::tag) ++emulator::failed_polls, emulator::pause();
  return word;
}

// It pauses, or one persistent block would claim every tile.
template <class T> T atomicAdd(T* at, T n) {
  const T before = (*at += n) - n;
  emulator::idle_rounds = 0, emulator::pause();
  return before;
}

inline void __threadfence() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clz(int bits) { return __builtin_clz(bits); }
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
inline bool __all_sync(unsigned lanes, bool vote) { return !__any_sync(lanes, !vote); }
template <class T> void atomicOr(T* at, T bits) { *at |= bits; }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum { cudaLaunchAttributeIgnore, cudaLaunchAttributeClusterDimension, cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  int id;
  struct {
    struct { unsigned x, y, z; } clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attribute;
  unsigned attribute_count;
};

inline const char* cudaGetErrorString(cudaError_t) { return "a bad launch, a deadlock or a write past shared memory"; }
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { return *status = {}, cudaSuccess; }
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
                   size_t shared_bytes, cudaStream_t, unsigned cluster_size = 0) {
  const Turn turn;
  static struct {
    void (*kernel)(Arguments, int);
    void** parameters;
  } launch;
  launch = {kernel, parameters};
  emulator::body = [] { launch.kernel(*(Arguments*)launch.parameters[0], *(int*)launch.parameters[1]); };
  gridDim = grid, blockDim = block;
  tag = static_cast<Arguments*>(parameters[0])->tag;
  return run_grid(shared_bytes, cluster_size) ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace emulator

// CUDA finds a kernel's parameters from its address. Here the launcher's own `Kernel` type does.
#define cudaLaunchKernel(address, ...) emulator::launch(Kernel(address), __VA_ARGS__)
#define cudaLaunchKernelExC(config, address, parameters)                                                       \
  emulator::launch(Kernel(address), (config)->grid, (config)->block, parameters, (config)->shared_bytes, nullptr, \
                   (config)->attribute->val.clusterDim.x)
