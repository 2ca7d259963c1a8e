// The second half of a transform: each element is finished with the total of its line or segment.
// A tile does that while it still holds its elements if it can, and else a second kernel does.
#pragma once
#include "chunk.cuh"
#include "summaries.cuh"

namespace gpuscan {

// Without offsets. One thread of each line `stores_totals`.
template <class Spec>
GPUSCAN_INLINE void finish_with_total(const Tile<Spec>& tile, Chunk<Spec>& chunk, StateOf<Spec> total, bool stores_totals) {
  using E = Elements<Spec>;
  const auto value = E::combine(E::identity(), total).value;
  GlobalAccessor<Spec> line = tile.global_at(chunk.row, chunk.column);
  if (stores_totals && tile.holds(chunk.row, chunk.column)) Spec::Operator::store_totals(line, value);
  const auto summary = Spec::Operator::summarise(line, {}, value);
  chunk.finish([&](int) { return summary; });
}

// The first kernel's share. The results of an open segment are wrong, until the second kernel's replace them.
template <class Spec> GPUSCAN_INLINE void finish_closed_segments(const TileSegments<Spec>& segments) {
  const Tile<Spec>& tile = segments.tile;
  if (segments.start_of_open_segment() == 0) return;
  __syncthreads();
  for_own_chunks(tile, [&](unsigned n) {
    Chunk<Spec> chunk(tile, n);
    chunk.read_segments();
    const Summaries<Spec> summaries(tile.args, tile.global_at(chunk.row, chunk.column).line);
    if (chunk.has_work()) chunk.finish([&](int k) { return summaries.load(chunk.segments[k]); });
  });
  store_operands(tile, typename Spec::Outputs{});
}

// For a tile that lies wholly in one open segment.
template <class Spec> GPUSCAN_INLINE void finish_open_tile(const Tile<Spec>& tile, int segment) {
  load_inputs(tile);
  with_own_chunks(tile, [&](Chunk<Spec>& chunk, unsigned) {
    const auto summary = Summaries<Spec>(tile.args, tile.global_at(chunk.row, chunk.column).line).load(segment);
    for (int& number : chunk.segments) number = segment;
    if (chunk.has_work()) chunk.finish([&](int) { return summary; });
  });
  store_operands(tile, typename Spec::Outputs{});
}

// For one in which the open segment begins. That is mostly near its end, so it is not worth staging.
// kThreads neighbouring threads share the work.
template <int kThreads, class Spec> GPUSCAN_INLINE void finish_open_end(const Tile<Spec>& tile, int segment, int begin) {
  using Shape = typename Spec::Shape;
  constexpr int kLanes = min(Shape::kLines, kThreads);
  for (int line = threadIdx.x % kLanes; line < Shape::kLines; line += kLanes) {
    const int row = line / Shape::kColumns, column = line % Shape::kColumns;
    if (!tile.holds(row, column)) continue;
    const auto summary = Summaries<Spec>(tile.args, tile.line(row, column)).load(segment);
#pragma unroll 2
    for (int position = begin + threadIdx.x % kThreads / kLanes; position < Shape::kPositions; position += kThreads / kLanes) {
      const Index index = tile.start() + position;
      Elements<Spec>::store(GlobalAccessor<Spec>{tile.args.tensors, tile.line(row, column), index}, summary,
                            Position::in_segment(segment, tile.view().in_memory(index)));
    }
  }
}

// The second kernel's share of as many tiles as the block has warps, from tile `highest` down. A short end
// is not worth more than a warp.
template <class Spec> GPUSCAN_INLINE void finish_open_segments(const Arguments<Spec>& args, int highest) {
  using Shape = typename Spec::Shape;
  constexpr int kWarps = Shape::kThreads / 32, kLongEnd = Shape::kPositions - max(256 / Shape::kLines, 1);
  // Each lane looks one of the tiles up.
  const int own = highest - threadIdx.x % kWarps;
  const Tile<Spec> own_tile(args, max(own, 0));
  const TileSegments<Spec> segments{own_tile};
  const int own_segment = segments.last, own_begin = own < 0 ? Shape::kPositions : segments.start_of_open_segment();
#pragma unroll 1
  for (int n = 0; n < kWarps; ++n) {
    const int segment = from_lane(own_segment, n), begin = from_lane(own_begin, n);
    if (begin == Shape::kPositions) continue;
    const Tile<Spec> tile(args, highest - n);
    if (begin == 0) __syncthreads(), finish_open_tile(tile, segment);
    else if (begin < kLongEnd) finish_open_end<Shape::kThreads>(tile, segment, begin);
    else if (threadIdx.x / 32 == n) finish_open_end<32>(tile, segment, begin);
  }
}

}  // namespace gpuscan
