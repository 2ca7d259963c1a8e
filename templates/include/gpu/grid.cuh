// What the host works out before a launch: how many tiles there are, and what lies where in scratch.
#pragma once
#include "offsets.cuh"
#include "team.cuh"

namespace gpuscan {

// Far enough ahead to hide the latency of memory, and near enough to stay in L2 until it is read.
constexpr int kPrefetchedShareOfL2 = 6;
// A reduction that spares L2 need not wait for it to be written back, but reads a little slower.
constexpr int kMostL2sSpared = 6;
constexpr Index kCacheLine = 128, kMostTiles = INT32_MAX;

inline TileDivisor tile_divisor(unsigned value) {
  const Word shift = 31 + (value > 1 ? 32 - __builtin_clz(value - 1) : 0);
  return {value, unsigned(((Word(1) << shift) + value - 1) / value), shift};
}

// It has no tiles if this kernel cannot run the geometry.
template <class Call> Grid grid_of(const typename Call::Geometry& geometry, const View<Call>& view) {
  using Shape = typename Call::Shape;
  const Index positions = max(Call::kReduce ? view.length : view.results.value, Index(1));
  const Index steps = covering(positions, Shape::kPositions);
  const Index row_tiles = covering(view.rows.value, Shape::kRows);
  const Index column_tiles = covering(view.columns.value, Shape::kColumns);
  const bool has_levels_enough = (steps - 1) >> min(Call::kLevels * Team<Call>::kBits, 62) == 0;
  if (double(view.batches) * row_tiles * steps * column_tiles > kMostTiles || !has_levels_enough) return {};

  Grid grid{};
  grid.tiles = view.batches * row_tiles * steps * column_tiles;
  grid.multiprocessors = geometry.multiprocessors;
  grid.blocks = Call::kPersistent ? min(grid.tiles, grid.multiprocessors * Call::kBlocksPerSm) : grid.tiles;
  constexpr Index kTileBytes = Index(Shape::kLines) * Shape::kPositions *
                               (element_bytes(typename Call::Inputs{}) + element_bytes(typename Call::Outputs{}));
  grid.prefetch_distance = geometry.l2_bytes / kPrefetchedShareOfL2 / kTileBytes;
  constexpr int kReadBytes = element_bytes(typename Call::Inputs{}) + element_bytes(typename Call::Mask{});
  const double lines = double(view.batches) * view.rows.value * view.columns.value;
  grid.spares_l2 = lines * view.length * kReadBytes <= kMostL2sSpared * geometry.l2_bytes;
  grid.column_tiles = tile_divisor(column_tiles);
  grid.steps = tile_divisor(steps);
  grid.row_tiles = tile_divisor(row_tiles);

  // Counters, a slot for each tile, and what the kernel in front finds in the offsets.
  const bool publishes = !Call::kElementwise && (steps > 1 || Call::kPasses > 1);
  grid.slots_at = Call::kOffsets || Call::kPersistent ? kCacheLine : 0;
  const Index slot_bytes = publishes ? grid.tiles * Team<Call>::kSlotWords * sizeof(Word) : 0;
  grid.marks_at = grid.slots_at + covering(slot_bytes, kCacheLine) * kCacheLine;
  const Index mark_bytes =
      Call::kReduce ? (steps + 1) * sizeof(SegmentMark) : (steps * Shape::kPositions / 32 + 1) * sizeof(unsigned);
  grid.scratch_bytes = grid.marks_at + (Call::kOffsets ? mark_bytes : 0);
  return grid;
}

}  // namespace gpuscan
