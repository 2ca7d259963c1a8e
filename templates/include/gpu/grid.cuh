// What the host works out before a launch: how many tiles there are, and what lies where in scratch.
#pragma once
#include "offsets.cuh"
#include "team.cuh"

namespace gpuscan {

// Far enough ahead to hide the latency of memory, and near enough to stay in L2 until it is read.
constexpr int kPrefetchedShareOfL2 = 6;
// Evict-first loads push no dirty lines out of L2, so a reduction need not wait for write-backs. They
// read a little slower, so inputs larger than this many L2s use ordinary loads.
constexpr int kMaxL2sToEvictFirst = 6;
constexpr Index kCacheLine = 128, kMaxTiles = INT32_MAX;

inline TileDivisor tile_divisor(unsigned value) {
  const Word shift = 31 + (value > 1 ? 32 - __builtin_clz(value - 1) : 0);
  return {value, unsigned(((Word(1) << shift) + value - 1) / value), shift};
}

// It has no tiles if this kernel cannot run the geometry.
template <class Spec> Grid grid_of(const typename Spec::Geometry& geometry, const View<Spec>& view) {
  using Shape = typename Spec::Shape;
  const Index positions = max(Spec::kReduce ? view.length : view.results.value, Index(1));
  const Index steps = covering(positions, Shape::kPositions);
  const Index row_tiles = covering(view.rows.value, Shape::kRows);
  const Index column_tiles = covering(view.columns.value, Shape::kColumns);
  const bool has_levels_enough = (steps - 1) >> min(Spec::kLevels * Team<Spec>::kBits, 62) == 0;
  if (double(view.batches) * row_tiles * steps * column_tiles > kMaxTiles || !has_levels_enough) return {};

  Grid grid{};
  grid.tiles = view.batches * row_tiles * steps * column_tiles;
  grid.multiprocessors = geometry.multiprocessors;
  grid.blocks = Spec::kPersistent ? min(grid.tiles, grid.multiprocessors * Spec::kBlocksPerSm) : grid.tiles;
  constexpr Index kTileBytes = Index(Shape::kLines) * Shape::kPositions *
                               (element_bytes(typename Spec::Inputs{}) + element_bytes(typename Spec::Outputs{}));
  grid.prefetch_distance = geometry.l2_bytes / kPrefetchedShareOfL2 / kTileBytes;
  constexpr int kReadBytes = element_bytes(typename Spec::Inputs{}) + element_bytes(typename Spec::Mask{});
  const double lines = double(view.batches) * view.rows.value * view.columns.value;
  grid.evicts_first = lines * view.length * kReadBytes <= kMaxL2sToEvictFirst * geometry.l2_bytes;
  grid.column_tiles = tile_divisor(column_tiles);
  grid.steps = tile_divisor(steps);
  grid.row_tiles = tile_divisor(row_tiles);

  // Counters, a slot for each tile, and what the kernel in front finds in the offsets.
  constexpr bool kLastTilePublishes = Spec::kPasses > 1 || (Spec::kTotals && Spec::kLevels > 0 && (Spec::kTransform || Spec::kOffsets));
  const bool publishes = !Spec::kElementwise && (steps > 1 || kLastTilePublishes);
  grid.slots_at = Spec::kOffsets || Spec::kPersistent ? kCacheLine : 0;
  const Index slot_bytes = publishes ? grid.tiles * Team<Spec>::kSlotWords * sizeof(Word) : 0;
  grid.marks_at = grid.slots_at + covering(slot_bytes, kCacheLine) * kCacheLine;
  const Index mark_bytes =
      Spec::kScan ? (steps * Shape::kPositions / 32 + 1) * sizeof(unsigned) : (steps + 1) * sizeof(SegmentMark);
  grid.numbers_at = grid.marks_at + (Spec::kOffsets ? mark_bytes : 0);
  grid.scratch_bytes = grid.numbers_at + (Spec::kScan && Spec::kNumbersSegments ? steps * Shape::kPositions * sizeof(int) : 0);
  if constexpr (Spec::kTransform && Spec::kTotals && Spec::kOffsets) {
    grid.summaries_at = covering(grid.scratch_bytes, kCacheLine) * kCacheLine;
    const Index summaries = view.batches * view.rows.value * column_tiles * (view.segments + 1) * Shape::kColumns;
    grid.scratch_bytes = grid.summaries_at + summaries * sizeof(typename Spec::Operator::Summary);
  }
  return grid;
}

}  // namespace gpuscan
