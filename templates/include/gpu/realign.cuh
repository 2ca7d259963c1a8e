// Misaligned runs at the speed of aligned ones. A plane has room for the aligned vectors that cover
// each run. Columns are then read where they fall; a chunk along a line is slid into place.
#pragma once
#include "walk.cuh"

namespace gpuscan {

// Wider elements can be copied asynchronously one by one, which is quick enough beside a store.
template <class Call, class O, class P = Plane<Call, O>>
constexpr bool kRealigns = O::kRole < Role::outputs && !kSkipsDropped<Call, O> && P::kAlong && O::kDense &&
                           !O::kFolded && P::kPadded && P::kVector > 1 && (P::kSize < 4 || Call::kReduce);

using Bytes16 = Vector<unsigned, 4>;

// The 16 bytes that begin `bytes` into low and run on into high.
GPUSCAN_INLINE Bytes16 slide(Bytes16 low, Bytes16 high, unsigned bytes) {
  unsigned words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.at[i], words[i + 4] = high.at[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) low.at[i] = (Word(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8;
  return low;
}

// One of the aligned vectors that cover a plane's runs. It may begin in front of the tensor, which
// is safe because allocations begin on a vector. They need not end on one.
template <class Call, class O> struct Covering {
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;
  static constexpr unsigned kPerRun = P::kRun / P::kIn16Bytes + 1;
  static constexpr bool kRunsArePositions = P::kAcross && !P::kPacked && Shape::kRows == 1;
  Bytes16* in_shared;
  const Bytes16* in_global;
  bool is_whole, is_cut;  // by the tensor's end; neither, if it is not wanted

  static GPUSCAN_INLINE size_t end_of(const Window<Call, O>& window) {
    return size_t(window.data() + window.strides().extent);
  }

  static GPUSCAN_INLINE unsigned count(const Window<Call, O>& window) {
    if (window.positions == 0) return 0;
    return (kRunsArePositions && !Call::kReverse ? window.positions : P::kElements / P::kRun) * kPerRun;
  }

  GPUSCAN_INLINE Covering(const Window<Call, O>& window, unsigned n) {
    constexpr int kPositionBytes = P::kWidth * P::kSize;
    const Tile<Call>& tile = window.tile;
    Spot spot = P::spot(n / kPerRun * P::kRun);
    if (Shape::kRows == 1) spot.row = 0;
    const int begin = Call::kReverse ? Shape::kPositions - window.positions : 0, end = begin + window.positions;
    const size_t run = size_t(window.data() + window.corner + window.distance(spot));
    const int from = 16 * (n % kPerRun) - run % 16;  // bytes from the start of the run
    in_shared = reinterpret_cast<Bytes16*>(staged<Call, O>(spot)) + n % kPerRun;
    in_global = reinterpret_cast<const Bytes16*>(run + from);
    const int abreast = P::kDown ? tile.rows : tile.columns;
    const int run_bytes = P::kRunsAreChunks ? (end - spot.position) * kPositionBytes : abreast * P::kSize;
    const bool has_begun = !Call::kReverse || (P::kRunsAreChunks ? from + 16 > (begin - spot.position) * kPositionBytes
                                                                 : spot.position >= begin);
    const bool has_ended = !kRunsArePositions && (spot.position >= end || from >= P::kRun * P::kSize);
    const bool is_wanted = tile.holds(spot.row, spot.column) & has_begun & !has_ended & (from < run_bytes);
    is_cut = is_wanted & (size_t(in_global) == end_of(window) / 16 * 16);
    is_whole = is_wanted & !is_cut;
  }
};

// `cp.async` could be told to read only a part, but memory checkers take that for the whole vector.
template <class Call, class O> GPUSCAN_INLINE void fetch_cut_vectors(const Window<Call, O>& window) {
  using T = typename O::Type;
  const unsigned elements = Covering<Call, O>::end_of(window) % 16 / sizeof(T);
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < Covering<Call, O>::count(window); n += Call::Shape::kThreads) {
    const Covering<Call, O> vector(window, n);
#pragma unroll 1
    for (unsigned i = 0; vector.is_cut && i < elements; ++i)
      reinterpret_cast<T*>(vector.in_shared)[i] = reinterpret_cast<const T*>(vector.in_global)[i];
  }
}

template <class Call, class O> GPUSCAN_INLINE void fetch_covering_vectors(const Window<Call, O>& window) {
  constexpr unsigned kThreads = Call::Shape::kThreads;
  const unsigned count = Covering<Call, O>::count(window);
  bool has_cut = false;
  if constexpr (Call::kStreams && Plane<Call, O>::kAlong) {
    constexpr int kBatch = 5;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < count; first += kBatch * kThreads) {
      Bytes16 held[kBatch], *const plane = reinterpret_cast<Bytes16*>(staged<Call, O>({}));
      int to[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Covering<Call, O> vector(window, first + i * kThreads);
        const bool wanted = vector.is_whole & (first + i * kThreads < count);
        load_streaming(held[i], vector.in_global, wanted, window.tile.args.spares_l2);
        to[i] = wanted ? vector.in_shared - plane : -1;
        has_cut |= vector.is_cut;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (to[i] >= 0) plane[to[i]] = held[i];
    }
  } else {
#pragma unroll 4
    for (unsigned n = threadIdx.x; n < count; n += kThreads) {
      const Covering<Call, O> vector(window, n);
      copy_async(vector.in_shared, vector.in_global, vector.is_whole);
      has_cut |= vector.is_cut;
    }
  }
  if (has_cut) fetch_cut_vectors(window);
}

// Once the vectors have arrived. Returns whether there was anything to do.
template <class Call, class O> GPUSCAN_INLINE bool realign(const Tile<Call>& tile) {
  if constexpr (kRealigns<Call, O>) {
    using P = Plane<Call, O>;
    const Window<Call, O> window(tile, tile.view().length);
    if (window.is_aligned()) return false;
    constexpr int kPerLine = Call::Shape::kChunksPerLine;
#pragma unroll 1
    for (unsigned chunk = threadIdx.x; chunk < P::kElements / P::kChunk; chunk += Call::Shape::kThreads) {
      const Spot spot = {int(chunk / P::kColumns / kPerLine), int(chunk / P::kColumns % kPerLine * P::kChunk),
                         int(chunk % P::kColumns)};
      const unsigned bytes = window.skew(spot);
      if (bytes == 0 || (!Call::kReverse && spot.position >= window.positions)) continue;
      auto* own = reinterpret_cast<Bytes16*>(staged<Call, O>(spot));
      Bytes16 low = own[0];
#pragma unroll
      for (int i = 0; i < P::kChunk / P::kVector; ++i) {
        const Bytes16 high = own[i + 1];
        own[i] = slide(low, high, bytes);
        low = high;
      }
    }
  }
  return kRealigns<Call, O>;
}

}  // namespace gpuscan
