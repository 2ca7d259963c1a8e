// A stream brings one operand's elements to a thread, or takes them away. The kernel calls:
//
//   fetch   to start copying a later tile into a stage of shared memory
//   open    before a chunk, whose first position in the tile is `first`
//   read    and write, for position k of the chunk
//   close   after the chunk
//   flush   after the tile
//
// In an unrolled chunk k is a constant, so `held` stays in registers. Reading a whole chunk before
// its first step keeps the latency of shared memory out of the chain of steps.
#pragma once
#include "lane.cuh"

namespace gpuscan {

// The defaults, for a stream that has nothing to do at some point. O only keeps the bases distinct.
template <class O> struct Idle {
  GPUSCAN_INLINE void fetch(Window, int) {}
  template <bool kUnrolled> GPUSCAN_INLINE void open(Window, int, int) {}
  template <bool kUnrolled> GPUSCAN_INLINE void close() {}
  GPUSCAN_INLINE void flush(Window) {}
};

// An aligned piece of an input. Neighbouring warps will want the rest of its cache line.
template <int kSize, bool kSkipsL1> GPUSCAN_INLINE void fetch_piece(void* to, const void* from, bool wanted) {
  copy_async<true, kSkipsL1>(static_cast<Bytes<kSize>*>(to), static_cast<const Bytes<kSize>*>(from), wanted);
}

// In place of a piece that would pass the tensor's end. `cp.async` could be told to read only a part,
// but memory checkers take that for the whole piece.
GPUSCAN_INLINE void fetch_bytes(unsigned char* to, const char* from, int begin, int end) {
#pragma unroll 1
  for (int at = begin; at < end; ++at) to[at] = from[at];
}

template <class O, class Spec> GPUSCAN_INLINE const char* end_of_tensor(const Lane<Spec>& lane) {
  const View<Spec>& view = lane.tensors.view;
  Index extent = view.strides[O::kIndex].extent;
  // That counts an entry for every position, but checkpoints are fewer.
  if constexpr (O::kIndexing == Indexing::checkpoint)
    extent += (view.length / Spec::kInterval + view.segments - view.length) * view.strides[O::kIndex].position[0];
  return reinterpret_cast<const char*>(lane.tensors.template pointer<O>() + extent);
}

template <class Spec, class O, Layout = O::kLayout, bool = kIsOutput<O>> struct Stream;

// Read before the first step, or written after the last.
template <class Spec, class O, bool kWrites> struct Stream<Spec, O, Layout::per_line, kWrites> : Idle<O> {
  using T = typename O::Type;
  const Lane<Spec>& lane;
  T held{};

  GPUSCAN_INLINE explicit Stream(const Lane<Spec>& lane) : lane(lane) {
    if constexpr (kIsInput<O>)
      if (O::kIndexing != Indexing::own || lane.tensors.view.length > 0) held = lane.template global_at<O>(0).template read<O>();
  }

  template <bool> GPUSCAN_INLINE const T& read(int) const { return held; }

  template <bool> GPUSCAN_INLINE void write(int, T value) const {
    if (lane.exists && lane.segment.template writes<Spec, O>()) lane.template global_at<O>(0).template write<O>(value);
  }
};

// Straight from or to global memory. That suits outputs whose lanes are neighbours there, and inputs
// too wide for shared memory, which are only prefetched into L2.
template <class Spec, class O, bool kWrites> struct Stream<Spec, O, Layout::direct, kWrites> : Idle<O> {
  using T = typename O::Type;
  const Lane<Spec>& lane;
  char* const origin = lane.template first_address<O>();
  char* chunk;

  GPUSCAN_INLINE explicit Stream(const Lane<Spec>& lane) : lane(lane) {}

  GPUSCAN_INLINE void fetch(Window window, int) const {
    constexpr int kPerEntry = kPositionsPerEntry<Spec, O>;
#pragma unroll 1
    for (int k = window.begin & -kPerEntry; !kWrites && k < window.end; k += kPerEntry) {
      const char* element = lane.template moved<O>(origin, Index((window.offset + k) / kPerEntry));
      for (int at = 0; at < sizeof(T); at += 128) prefetch_to_l2(element + at);
    }
  }

  template <bool> GPUSCAN_INLINE void open(Window window, int, int first) {
    chunk = opaque(lane.template moved<O>(origin, Index((window.offset + first) / kPositionsPerEntry<Spec, O>)));
  }

  template <bool> GPUSCAN_INLINE T read(int k) const { return load_element<T>(lane.template moved<O>(chunk, k)); }

  template <bool> GPUSCAN_INLINE void write(int k, T value) const {
    bool is_wanted = lane.exists;
    if constexpr (O::kIndexing == Indexing::partial_sum) value = summed(value), is_wanted &= lane.number < kColumnLanes<Spec>;
    char* const to = lane.template moved<O>(chunk, k);
    if constexpr (sizeof(T) == alignment_of(sizeof(T))) store_if(is_wanted, reinterpret_cast<T*>(to), value);
    else if (is_wanted) store_element(to, value);
  }

  // Over the warp's rows, in tree order.
  GPUSCAN_INLINE T summed(T element) const {
#pragma unroll
    for (int n = 0; n < kComponents<T>; ++n) {
      auto& total = components_of(element)[n];
      total = lane.exists ? total : 0;
#pragma unroll
      for (int bit = kColumnLanes<Spec>; bit < 32; bit *= 2) total += from_lane(total, lane.number ^ bit);
    }
    return element;
  }
};

// Each thread fetches its own elements, so it takes any strides. It is quick if the lanes'
// elements are neighbours in memory.
template <class Spec, class O> struct Stream<Spec, O, Layout::along_columns, false> : Idle<O> {
  using T = typename O::Type;
  static constexpr int kSize = sizeof(T), kPerEntry = kPositionsPerEntry<Spec, O>;
  static constexpr int kEntries = Spec::kPositions / kPerEntry, kChunkEntries = Spec::kChunk / kPerEntry;
  static constexpr int kSharedAt = Spec::kSharedAt[O::kIndex], kPitch = Spec::kPitches[O::kIndex];
  // Copies move aligned words at least. So a smaller or odd element lies somewhere within its words.
  static constexpr int kUnit = max(alignment_of(kSize), 4), kSlack = kSize % 4 ? 4 - alignment_of(kSize) : 0;
  static constexpr int kUnits = covering(kSize + kSlack, kUnit);

  const Lane<Spec>& lane;
  char* const origin = lane.template first_address<O>();
  const unsigned char* chunk;
  char* in_global;  // the chunk, or any other that begins at the same place within its word
  T held[kChunkEntries];

  GPUSCAN_INLINE explicit Stream(const Lane<Spec>& lane) : lane(lane) {}

  GPUSCAN_INLINE unsigned char* slot(int stage, int entry) const {
    return lane.shared + kSharedAt + ((stage * kEntries + entry) * 32 + lane.number) * kPitch;
  }

  GPUSCAN_INLINE bool has_whole_words(const char* element) const { return kSlack == 0 || element + kSize + 3 <= end_of_tensor<O>(lane); }

  static GPUSCAN_INLINE void copy_words(unsigned char* to, const char* from) {
    const int skipped = kSlack ? size_t(from) % 4 : 0;
#pragma unroll
    for (int at = 0; at < kUnits * kUnit; at += kUnit)
      fetch_piece<kUnit, false>(to + at, from - skipped + at, at < kSize || at < skipped + kSize);
  }

  GPUSCAN_INLINE void fetch(Window window, int stage) {
    char* from = lane.template moved<O>(origin, Index(window.offset / kPerEntry));
    bool is_whole = window.end - window.begin == Spec::kPositions;
    if constexpr (kSlack > 0) is_whole &= kPerEntry == 1 && has_whole_words(lane.template moved<O>(from, kEntries - 1));
    if (is_whole) {
      constexpr int kTogether = min(int(power_of_two_below(16 / kUnits)), kEntries);
#pragma unroll 1
      for (int first = 0; first < kEntries; first += kTogether, from = lane.template moved<O>(from, kTogether)) {
        from = opaque(from);
#pragma unroll
        for (int n = 0; n < kTogether; ++n) copy_words(slot(stage, first + n), lane.template moved<O>(from, n));
      }
    } else if (window.begin < window.end) {
#pragma unroll 1
      for (int entry = window.begin / kPerEntry; entry * kPerEntry < window.end; ++entry) {
        const char* const element = lane.template moved<O>(from, entry);
        if (has_whole_words(element)) copy_words(slot(stage, entry), element);
        else fetch_bytes(slot(stage, entry) + size_t(element) % 4, element, 0, kSize);
      }
    }
  }

  template <bool kUnrolled> GPUSCAN_INLINE void open(Window window, int stage, int first) {
    chunk = slot(stage, first / kPerEntry);
    in_global = lane.template moved<O>(origin, Index(kChunkEntries % 4 ? (window.offset + first) / kPerEntry : 0));
    if constexpr (kUnrolled) {
#pragma unroll
      for (int k = 0; k < kChunkEntries; ++k) held[k] = read<false>(k);
    }
  }

  template <bool kUnrolled> GPUSCAN_INLINE T read(int k) const {
    if constexpr (kUnrolled) return held[k];
    else return load_element<T>(chunk + (kSlack ? int(size_t(lane.template moved<O>(in_global, k % 4)) % 4) : 0) + k * 32 * kPitch);
  }
};

}  // namespace gpuscan
