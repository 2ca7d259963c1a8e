// Misaligned runs at the speed of aligned ones. A plane has room for the aligned vectors that cover
// each run. Columns are then read where they fall; a chunk along a line is slid into place.
#pragma once
#include "walk.cuh"

namespace gpuscan {

// Wider elements can be copied asynchronously one by one, which is quick enough beside a store.
template <class Call, class O, class P = Plane<Call, O>>
constexpr bool kRealigns = O::kRole < Role::outputs && !kSkipsDropped<Call, O> && P::kAlong && O::kDense && !O::kFolded &&
                           P::kPadded && P::kVector > 1 && (P::kSize < 4 || Call::kReduce);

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

// It reads nothing past a run's end. In front it may read the rest of a vector, which is safe
// because allocations begin on one.
template <class Call, class O> GPUSCAN_INLINE void fetch_covering_vectors(const Window<Call, O>& window) {
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;
  constexpr unsigned kPerRun = P::kRun / P::kIn16Bytes + 1;
  constexpr int kPositionBytes = P::kWidth * P::kSize;
  const Tile<Call>& tile = window.tile;
  if (window.positions == 0) return;
  const int begin = Call::kReverse ? Shape::kPositions - window.positions : 0, end = begin + window.positions;
  constexpr bool kRunsArePositions = P::kAcross && !P::kPacked && Shape::kRows == 1;
  const unsigned runs = kRunsArePositions ? end : P::kElements / P::kRun;
#pragma unroll 4
  for (unsigned n = threadIdx.x; n < runs * kPerRun; n += Shape::kThreads) {
    const unsigned vector = n % kPerRun;
    Spot spot = P::spot(n / kPerRun * P::kRun);
    if (Shape::kRows == 1) spot.row = 0;
    const size_t address = size_t(window.data() + window.corner + window.distance(spot));
    // In bytes from the start of the run: where the vector begins, and where the tensor's part ends.
    const int from = 16 * vector - address % 16;
    const int high = P::kRunsAreChunks ? min(end - spot.position, P::kChunk) * kPositionBytes : (P::kDown ? tile.rows : tile.columns) * P::kSize;
    const bool has_begun = !Call::kReverse || (P::kRunsAreChunks ? from + 16 > (begin - spot.position) * kPositionBytes : spot.position >= begin);
    const bool wanted = tile.holds(spot.row, spot.column) & has_begun & (kRunsArePositions || spot.position < end) & (from < high);
    copy_async(reinterpret_cast<Bytes16*>(staged<Call, O>(spot)) + vector, reinterpret_cast<const Bytes16*>(address + from),
               wanted, min(high - from, 16));
  }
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
      const Spot spot = {int(chunk / P::kColumns / kPerLine), int(chunk / P::kColumns % kPerLine * P::kChunk), int(chunk % P::kColumns)};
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
