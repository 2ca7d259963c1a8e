// The loops that the compiler vectorises. No pass of their bodies may depend on another.
#pragma once
#ifdef __clang__
#define GPUSCAN_VECTORISED _Pragma("clang loop vectorize(assume_safety) interleave(disable) unroll(disable)")
#else
// GCC would make branches of selects, and a memcpy of a plain lift, and then could not vectorise them.
#pragma GCC optimize("no-tree-sink", "no-thread-jumps", "no-tree-pre", "no-tree-loop-distribute-patterns", "vect-cost-model=dynamic")
// These repeat the command line, which versions before 12 forget at such a pragma.
#pragma GCC optimize("tree-vectorize", "no-math-errno", "no-trapping-math", "fp-contract=off", "wrapv")
#define GPUSCAN_VECTORISED _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#endif

#include "interface.h"

namespace gpuscan::cpu {

// A reduction by offsets reads its results off a scan.
template <class Spec> constexpr bool kScans = !Spec::kReduce || Spec::kOffsets;

template <int kLanes, class Body> GPUSCAN_INLINE void in_lanes(Index first, Body body) {
  GPUSCAN_VECTORISED
  for (Index lane = 0; lane < kLanes; ++lane) body(first + lane);
}

// These ask for the next tile's memory a little at a time. Asked for all at once, it would stall
// the core just as reading it would.
template <class Spec, class = typename Spec::Operands> class Loops;

template <class Spec, class... Os> class Loops<Spec, List<Os...>> {
  static constexpr int kPace = 64;  // elements between prefetches
  // With AVX2, prefetch into L1 (3), which is a tenth quicker on an EPYC. Otherwise, into L2 (2).
  static constexpr int kLocality = Spec::kVectorBytes == 32 ? 3 : 2;
  static constexpr int kPassesOverATile = Spec::kElementwise ? 1 : kScans<Spec> ? 4 : 2;
  // With so many operands, prefetching and vectorising them all would take long to build.
  static constexpr bool kIsCrowded = sizeof...(Os) > 24;
  template <class O> static constexpr bool kPrefetches = O::kStaged && !kIsCrowded;
  TileBuffer* const buffers;
  const char* next[sizeof...(Os)];

  // Once through, it goes over its last run again, which costs little.
  template <class O, int kPasses> GPUSCAN_INLINE void prefetch() {
    if constexpr (kPrefetches<O>) {
      constexpr int kBytes = kPace * kPasses / kPassesOverATile * sizeof(typename O::Type);
      Prefetch& ahead = buffers[O::kIndex].ahead;
      const char*& at = next[O::kIndex];
#pragma GCC unroll 16
      for (int line = 0; line < kBytes; line += kCacheLine) __builtin_prefetch(at + line, 0, kLocality);
      if (__builtin_expect((at += kBytes) < ahead.end, true)) return;
      ahead.end += ahead.runs_left-- > 0 ? ahead.stride : 0;
      at = ahead.end - ahead.run_bytes;
    }
  }

  template <int kPasses = 1> GPUSCAN_INLINE void prefetch_all() { (prefetch<Os, kPasses>(), ...); }

 public:
  GPUSCAN_INLINE explicit Loops(Frame& frame)
      : buffers(frame.buffers), next{kPrefetches<Os> ? buffers[Os::kIndex].ahead.next : nullptr...} {}
  GPUSCAN_INLINE ~Loops() { ((kPrefetches<Os> ? void(buffers[Os::kIndex].ahead.next = next[Os::kIndex]) : void()), ...); }

  template <class Body> GPUSCAN_INLINE void exactly(unsigned count, Body body) {
    for (unsigned first = 0; first < count; first += 4 * kPace) {
      const unsigned end = min(count, first + 4 * kPace);
#pragma GCC unroll 1
      for (unsigned left = (end - first) / kPace; left > 0; --left) prefetch_all();
      GPUSCAN_VECTORISED
      for (unsigned n = first; n < end; ++n) {
        if constexpr (kIsCrowded) asm volatile("");  // stops the vectoriser
        body(n);
      }
    }
  }

  // To be called for each block of kSize elements, by a loop that does the work of kPasses passes over the tile.
  template <int kSize, int kPasses> GPUSCAN_INLINE void prefetch_for_block(Index block) {
    if (Word(block * kSize) % kPace == 0) prefetch_all<kPasses * max(kSize / kPace, 1)>();
  }

  // Calls `body`, which is vectorised already, for each block of kSize. `count` is rounded up.
  template <int kSize, int kPasses = 1, class Body> GPUSCAN_INLINE void in_blocks(Index count, Body body) {
#pragma GCC unroll 1
    for (Index block = 0; block * kSize < count; ++block) {
      prefetch_for_block<kSize, kPasses>(block);
      body(block);
    }
  }

  // Up to a multiple of kLanes. `taken` keeps the pace from one short loop to the next.
  template <int kLanes, class Body> GPUSCAN_INLINE void at_least(Index count, Index taken, Body body) {
    Index first = 0;
    do {
      if (Word(taken + first) % kPace < kLanes) prefetch_all();
      in_lanes<kLanes>(first, body);
    } while ((first += kLanes) < count);
  }
};

}  // namespace gpuscan::cpu
