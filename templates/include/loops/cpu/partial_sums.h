// Adds up a buffer's lines, kLines at a time: in tree order, and padded with zeros, as on a GPU.
#pragma once
#include "moves.h"

namespace gpuscan::cpu {

// In place, `count` values become the sums of each kTerms neighbours.
template <int kTerms, class T> GPUSCAN_INLINE void sum_neighbours(T* values, Index count) {
  if constexpr (kTerms > 1) {
#pragma GCC ivdep
    for (Index n = 0; n < count / 2; ++n) values[n] = values[2 * n] + values[2 * n + 1];
    sum_neighbours<kTerms / 2>(values, count / 2);
  }
}

// It overwrites the buffer, in which a *row* is one component at one position, for a block's lanes.
template <class T, class Stored, int kLanes, int kLines> GPUSCAN_OUTLINED void store_sums(Patch patch) {
  constexpr int kInBlock = min(kLines, kLanes), kSumsInRow = kLanes / kInBlock, kBlocks = kLines / kInBlock;
  const Index rows = patch.positions * patch.components;
  auto block_of = [&](Index line) { return reinterpret_cast<T*>(patch.buffer + line / kLanes * patch.block_stride); };

  for (Index line = patch.lines; line % kLanes != 0; ++line)
    for (Index row = 0; row < rows; ++row) block_of(line)[row * kLanes + line % kLanes] = 0;
  for (Index line = 0; line < patch.lines; line += kLanes) sum_neighbours<kInBlock>(block_of(line), rows * kLanes);

  for (Index first = 0; first < patch.lines; first += kLines, patch.memory += patch.line_stride) {
    for (Index position = 0, row = 0; position < patch.positions; ++position) {
      auto* const element = reinterpret_cast<Stored*>(patch.memory + position * patch.position_stride);
      for (Index component = 0; component < patch.components; ++component, ++row) {
        T terms[kBlocks] = {};
        for (Index n = 0, line = first; n < kBlocks && line < patch.lines; ++n, line += kLanes)
          terms[n] = block_of(line)[row * kSumsInRow + line % kLanes / kInBlock];
        sum_neighbours<kBlocks>(terms, kBlocks);
        element[component] = cast<Stored>(terms[0]);
      }
    }
  }
}

}  // namespace gpuscan::cpu
