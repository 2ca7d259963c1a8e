// A reduction by offsets. The tile is totalled as if it had no segments, and then a thread puts
// each segment together from the nodes. Only a segment that began earlier waits for other tiles.
#pragma once
#include "nodes.cuh"
#include "team.cuh"
#include "transfer.cuh"

namespace gpuscan {

// The last of `count` segments that begins at or before a position. kLanes lanes search together.
template <int kLanes, class Offset>
GPUSCAN_INLINE Index segment_at(Index position, const Offset* offsets, Index first, Index count) {
  while (count > 1) {
    const Index step = (count + max(kLanes, 2) - 1) / max(kLanes, 2), probe = kLanes > 1 ? threadIdx.x % 32 * step : step;
    const bool is_before = probe == 0 || (probe < count && offsets[first + probe] <= position);
    const Index passed = (kLanes > 1 ? __popc(__ballot_sync(0xffffffffu, is_before)) - 1 : is_before) * step;
    first += passed;
    count = min(step, count - passed);
  }
  return first;
}

// The segments from `first` up to `last` end in the tile, and `last` runs on into the next.
template <class Call> struct Segments {
  using Shape = typename Call::Shape;
  static constexpr int kPositions = Shape::kPositions;
  const Tile<Call>& tile;
  const Index first = Call::kLevels > 0 ? KeptNodes<Call>::here().first_segment : 0;
  const Index last = Call::kLevels > 0 ? KeptNodes<Call>::here().last_segment : tile.view().segments;

  // While the planes are on their way.
  static GPUSCAN_INLINE void find(const Tile<Call>& tile) {
    const auto* offsets = tile.args.tensors.offsets();
    const Index segments = tile.view().segments;
#pragma unroll 1
    for (int side = threadIdx.x / 32; Call::kLevels > 0 && side < 2; side += Shape::kThreads / 32) {
      const bool is_an_end = side ? tile.is_last() : tile.step == 0;
      const Index found = is_an_end ? side * segments : segment_at<32>(tile.start() + side * kPositions, offsets, 0, segments);
      if (threadIdx.x % 32 == 0) (side ? KeptNodes<Call>::here().last_segment : KeptNodes<Call>::here().first_segment) = found;
    }
  }

  // Where a segment begins, counted from the tile's start.
  GPUSCAN_INLINE Index bound(Index segment) const { return Word(tile.args.tensors.offsets()[segment]) - tile.start(); }
  static GPUSCAN_INLINE int within_tile(Index bound) { return min(max(bound, 0), kPositions); }

  // In front of a line's first segment stands the identity, and in front of any other nothing.
  GPUSCAN_INLINE bool restarts(Index begin) const { return Word(begin) < kPositions && tile.start() + begin > 0; }

  // Empty segments can outnumber the positions without bound. Then each position looks for a
  // segment that begins there, and the empty ones are left to the whole GPU.
  GPUSCAN_INLINE bool are_crowded() const { return last - first > 4 * kPositions; }

  // Those that begin in the tile, a share for each chunk of the line. The last one's total so far
  // is left for the team.
  GPUSCAN_INLINE void total_own(const Nodes<Call>& nodes, int share, bool stores) const {
    const bool is_real = stores && tile.holds(nodes.row, nodes.column);
    const int count = !is_real ? 0 : are_crowded() ? kPositions : max(last - first, 0);
    Cell<Call> cell = tile.cell(nodes.row, nodes.column);
#pragma unroll 1
    for (int n = share - (Call::kLevels > 0); n < count; n += Shape::kChunksPerLine) {
      const bool runs_on = Call::kLevels > 0 && n < 0;
      if (runs_on && tile.is_last()) continue;
      Index segment = runs_on ? last : first + n;
      if (are_crowded() && !runs_on) {
        segment = segment_at<1>(tile.start() + n, tile.args.tensors.offsets(), first, last - first);
        if (bound(segment) != n) continue;
      }
      const Index begin = bound(segment), end = bound(segment + 1);
      if (begin > end) tile.args.bad_offsets().raise();
      if (runs_on ? !restarts(begin) : begin < 0) continue;
      Stretch<Call> stretch{nodes, within_tile(begin), min(within_tile(end), tile.positions_of(tile.view().length)),
                            restarts(begin), Call::Operator::identity()};
      const auto total = stretch.totalled();
      cell.position = segment;
      if (runs_on) nodes.spare() = total;
      else Elements<Call>::store(cell, total);
    }
  }

  // Publishes the tile's total, and ends the segment that began in an earlier tile.
  template <Pass kPass> GPUSCAN_INLINE void exchange(const Team<Call>& team) const {
    const Nodes<Call> nodes{tile, team.row(), team.column()};
    const bool ends_afresh = !tile.is_last() && restarts(bound(last));
    const StateOf<Call> total{ends_afresh ? nodes.spare() : nodes.kept(0, kPositions), ends_afresh};
    if (kPass == Pass::totals) return team.publish(total);
    if (first >= last || tile.step == 0 || bound(first) >= 0) return team.hand_on(total);

    const Span<Call> span = team.look_back(total);
    if (team.member != 0 || !tile.holds(nodes.row, nodes.column)) return;
    const int end = min(within_tile(bound(first + 1)), tile.positions_of(tile.view().length));
    Stretch<Call> stretch{nodes, 0, end, false, span.begin.value};
    Elements<Call>::store(tile.cell(nodes.row, nodes.column, first), end == kPositions ? span.end.value : stretch.totalled());
  }
};

template <class Call> GPUSCAN_INLINE void keep_nodes(Chunk<Call>& chunk, const Nodes<Call>& nodes) {
  using Shape = typename Call::Shape;
  const int start = chunk.number * Shape::kChunk;
  auto total = Elements<Call>::identity();
  if (chunk.has_work())
    total = chunk.template node<Shape::kChunk, false>(0, [&](int first, int count, StateOf<Call> node) {
      if (count >= nodes.kLeaf) KeptNodes<Call>::here().totals[(2 * first + count) / nodes.kLeaf - 1][threadIdx.x] = node.value;
    });
  nodes.template keep_above<Shape::kGroup, Shape::kColumns>(total.value, start, Shape::kChunk, true);
}

template <class Call, Pass kPass> GPUSCAN_INLINE void total_segments(const Tile<Call>& tile) {
  using Shape = typename Call::Shape;
  Segments<Call>::find(tile);
  await_planes(tile, typename Call::Operands{});
  const Segments<Call> segments{tile};
  if (segments.are_crowded() && threadIdx.x == 0) tile.args.empties_left().raise();
  if (const Index ahead = segments.first + threadIdx.x * 16; Call::kLevels > 0 && ahead <= segments.last)
    prefetch_to_l2(tile.args.tensors.offsets() + ahead);

  if constexpr (Shape::kChunksPerLine == 1) {
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < tile.rows * Shape::kColumns; n += Shape::kThreads) {
      Chunk<Call> chunk(tile, n);
      const Nodes<Call> nodes{tile, chunk.row, chunk.column};
      keep_nodes(chunk, nodes);
      segments.total_own(nodes, 0, true);
    }
  } else {
    Chunk<Call> chunk(tile, threadIdx.x);
    const Nodes<Call> nodes{tile, chunk.row, chunk.column};
    keep_nodes(chunk, nodes);
    __syncthreads();
    const Team<Call> team(tile);
    if constexpr (Shape::kGroupsPerLine > 1) {
      if (team.exists()) {
        constexpr int kCount = Shape::kGroup * Shape::kChunk;
        const Nodes<Call> upper{tile, team.row(), team.column()};
        const int first = team.member % Shape::kGroupsPerLine * kCount;
        upper.template keep_above<Shape::kGroupsPerLine, 1>(upper.kept(first, kCount), first, kCount, team.member < Shape::kGroupsPerLine);
      }
      __syncthreads();
    }
    if (Shape::kPacked == 0 || chunk.column < Shape::kPacked) segments.total_own(nodes, chunk.number, kPass == Pass::whole);
    if constexpr (Call::kLevels > 0) {
      __syncthreads();
      if (team.exists()) segments.template exchange<kPass>(team);
    }
  }
}

}  // namespace gpuscan
