// Slides the vectors of a misaligned line: into place once they are loaded, and back to be stored.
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

template <int kVectors> GPUSCAN_INLINE void slide_in_place(Bytes16* vectors, unsigned bytes) {
  Bytes16 low = vectors[0];
#pragma unroll 4  // or all the vectors would be loaded first, and spill
  for (int i = 0; i < kVectors; ++i) {
    const Bytes16 high = vectors[i + 1];
    vectors[i] = slide(low, high, bytes);
    low = high;
  }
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
      // With a copy of the loop for each whole number of words, `slide` has nothing to select.
#pragma unroll
      for (unsigned words = 0; words < 4; ++words)
        if (opaque(bytes / 4) == words) slide_in_place<S::kChunk / S::kVector>(own, 4 * words + bytes % 4);
    }
  }
  return kRealigns<Spec, O>;
}

// Wider elements are quick enough one by one, and short lines are mostly ends.
template <class Spec, class O, class S = SharedTile<Spec, O>>
constexpr bool kSlidesToStore = S::kAlongPositions && O::kDense && !O::kMultiStride && S::kSize < 4 &&
                                S::kVector == S::kPer16Bytes && Spec::Shape::kPositions >= 256;

// Stores misaligned lines by aligned vectors, each made from two in shared memory, and then their ends.
template <class Spec, class O> GPUSCAN_INLINE void store_slid_vectors(const GlobalTile<Spec, O>& global) {
  using S = SharedTile<Spec, O>;
  using Shape = typename Spec::Shape;
  constexpr int kVector = S::kVector;
  const int begin = Spec::kReverse ? Shape::kPositions - global.positions : 0, end = begin + global.positions;
  const ThreadCopy<Spec, O, kVector> copy{global};
#pragma unroll
  for (int move = 0; move < copy.kMoves; ++move) {
    if (!copy.is_in_tile(move)) break;
    const Coord coord = copy.coord(move);
    const unsigned bytes = -size_t(copy.in_global(move)) % 16 / S::kSize * S::kSize;  // up to the next multiple
    const int first = coord.position + bytes / S::kSize;
    const bool is_whole = global.tile.holds(coord.row, coord.column) & (first >= begin) & (first + kVector <= end);
    const auto* low = reinterpret_cast<const Bytes16*>(copy.in_shared(move));
    // The next vector lies past any padding. At the end of the tile's line there is none, and none is needed.
    const bool ends_chunk = (coord.position + kVector) % S::kChunk == 0, ends_line = coord.position + kVector == Shape::kPositions;
    const int next = ends_line ? 0 : ends_chunk ? S::index({0, S::kChunk, 0}) - S::kChunk + kVector : kVector;
    auto* to = reinterpret_cast<Bytes16*>(reinterpret_cast<char*>(copy.in_global(move)) + bytes);
    store_if(is_whole, to, slide(*low, low[next / kVector], bytes));
  }
#pragma unroll 1
  for (unsigned n = threadIdx.x; n < Shape::kLines * 2 * kVector; n += Shape::kThreads) {
    const int line = n / (2 * kVector), k = n % kVector;
    const bool is_front = n / kVector % 2 == 0;
    const Coord coord = {line / Shape::kColumns, is_front ? begin + k : end - 1 - k, line % Shape::kColumns};
    const int vector_start = coord.position - global.misalignment(coord) / S::kSize;
    const bool is_left = is_front ? vector_start < begin : vector_start + kVector > end;
    if (is_left && k < global.positions && global.tile.holds(coord.row, coord.column))
      global.data()[global.corner + global.distance(coord)] = *staged<Spec, O>(coord);
  }
}

}  // namespace gpuscan
