// Misaligned runs at the speed of aligned ones. A shared tile has room for the aligned vectors that cover
// each run. Columns are then read where they fall; a chunk along a line is slid into place.
#pragma once
#include "thread_copy.cuh"

namespace gpuscan {

// Wider elements can be copied asynchronously one by one, which is quick enough beside a store.
template <class Spec, class O, class S = SharedTile<Spec, O>>
constexpr bool kRealigns = O::kRole < Role::outputs && !kSkipsDropped<Spec, O> && S::kAlongPositions && O::kDense &&
                           !O::kMultiStride && S::kPadded && S::kVector > 1 && (S::kSize < 4 || Spec::kReduce);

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

// One of the aligned vectors that cover a shared tile's runs. It may begin in front of the tensor, which
// is safe because allocations begin on a vector. They need not end on one.
template <class Spec, class O> struct CoveringVector {
  using S = SharedTile<Spec, O>;
  using Shape = typename Spec::Shape;
  static constexpr unsigned kPerRun = S::kRun / S::kPer16Bytes + 1;
  static constexpr bool kRunsArePositions = S::kAlongColumns && !S::kPacked && Shape::kRows == 1;
  Bytes16* in_shared;
  const Bytes16* in_global;
  bool is_whole, is_cut;  // by the tensor's end; neither, if it is not wanted

  static GPUSCAN_INLINE size_t end_of(const GlobalTile<Spec, O>& global) {
    return size_t(global.data() + global.strides().extent);
  }

  static GPUSCAN_INLINE unsigned count(const GlobalTile<Spec, O>& global) {
    if (global.positions == 0) return 0;
    return (kRunsArePositions && !Spec::kReverse ? global.positions : S::kElements / S::kRun) * kPerRun;
  }

  GPUSCAN_INLINE CoveringVector(const GlobalTile<Spec, O>& global, unsigned n) {
    constexpr int kPositionBytes = S::kWidth * S::kSize;
    const Tile<Spec>& tile = global.tile;
    Coord coord = S::coord(n / kPerRun * S::kRun);
    if (Shape::kRows == 1) coord.row = 0;
    const int begin = Spec::kReverse ? Shape::kPositions - global.positions : 0, end = begin + global.positions;
    const size_t run = size_t(global.data() + global.corner + global.distance(coord));
    const int from = 16 * (n % kPerRun) - run % 16;  // bytes from the start of the run
    in_shared = reinterpret_cast<Bytes16*>(staged<Spec, O>(coord)) + n % kPerRun;
    in_global = reinterpret_cast<const Bytes16*>(run + from);
    const int elements_per_position = S::kAlongRows ? tile.rows : tile.columns;
    const int run_bytes =
        S::kRunsAreChunks ? (end - coord.position) * kPositionBytes : elements_per_position * S::kSize;
    const bool has_begun = !Spec::kReverse || (S::kRunsAreChunks ? from + 16 > (begin - coord.position) * kPositionBytes
                                                                 : coord.position >= begin);
    const bool has_ended = !kRunsArePositions && (coord.position >= end || from >= S::kRun * S::kSize);
    const bool is_wanted = tile.holds(coord.row, coord.column) & has_begun & !has_ended & (from < run_bytes);
    is_cut = is_wanted & (size_t(in_global) == end_of(global) / 16 * 16);
    is_whole = is_wanted & !is_cut;
  }
};

// `cp.async` could be told to read only a part, but memory checkers take that for the whole vector.
template <class Spec, class O> GPUSCAN_INLINE void load_cut_vectors(const GlobalTile<Spec, O>& global) {
  using T = typename O::Type;
  const unsigned elements = CoveringVector<Spec, O>::end_of(global) % 16 / sizeof(T);
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < CoveringVector<Spec, O>::count(global); n += Spec::Shape::kThreads) {
    const CoveringVector<Spec, O> vector(global, n);
#pragma unroll 1
    for (unsigned i = 0; vector.is_cut && i < elements; ++i)
      reinterpret_cast<T*>(vector.in_shared)[i] = reinterpret_cast<const T*>(vector.in_global)[i];
  }
}

template <class Spec, class O> GPUSCAN_INLINE void load_covering_vectors(const GlobalTile<Spec, O>& global) {
  constexpr unsigned kThreads = Spec::Shape::kThreads;
  const unsigned count = CoveringVector<Spec, O>::count(global);
  bool has_cut = false;
  if constexpr (Spec::kStreamingLoads && SharedTile<Spec, O>::kAlongPositions) {
    constexpr int kBatch = 5;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < count; first += kBatch * kThreads) {
      Bytes16 held[kBatch], *const shared_tile = reinterpret_cast<Bytes16*>(staged<Spec, O>({}));
      int to[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const CoveringVector<Spec, O> vector(global, first + i * kThreads);
        const bool wanted = vector.is_whole & (first + i * kThreads < count);
        load_streaming(held[i], vector.in_global, wanted, global.tile.args.evicts_first);
        to[i] = wanted ? vector.in_shared - shared_tile : -1;
        has_cut |= vector.is_cut;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (to[i] >= 0) shared_tile[to[i]] = held[i];
    }
  } else {
#pragma unroll 4
    for (unsigned n = threadIdx.x; n < count; n += kThreads) {
      const CoveringVector<Spec, O> vector(global, n);
      copy_async(vector.in_shared, vector.in_global, vector.is_whole);
      has_cut |= vector.is_cut;
    }
  }
  if (has_cut) load_cut_vectors(global);
}

// Once the vectors have arrived. Returns whether there was anything to do.
template <class Spec, class O> GPUSCAN_INLINE bool realign(const Tile<Spec>& tile) {
  if constexpr (kRealigns<Spec, O>) {
    using S = SharedTile<Spec, O>;
    const GlobalTile<Spec, O> global(tile, tile.view().length);
    if (global.is_aligned()) return false;
    constexpr int kPerLine = Spec::Shape::kChunksPerLine;
#pragma unroll 1
    for (unsigned chunk = threadIdx.x; chunk < S::kElements / S::kChunk; chunk += Spec::Shape::kThreads) {
      const Coord coord = {int(chunk / S::kColumns / kPerLine), int(chunk / S::kColumns % kPerLine * S::kChunk),
                         int(chunk % S::kColumns)};
      const unsigned bytes = global.misalignment(coord);
      if (bytes == 0 || (!Spec::kReverse && coord.position >= global.positions)) continue;
      auto* own = reinterpret_cast<Bytes16*>(staged<Spec, O>(coord));
      Bytes16 low = own[0];
#pragma unroll
      for (int i = 0; i < S::kChunk / S::kVector; ++i) {
        const Bytes16 high = own[i + 1];
        own[i] = slide(low, high, bytes);
        low = high;
      }
    }
  }
  return kRealigns<Spec, O>;
}

}  // namespace gpuscan
