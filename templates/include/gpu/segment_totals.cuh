// The totals of a reduction or a transform by offsets. The tile is totalled as if it had no segments,
// and then a thread puts each segment together from the nodes. Only a segment that began earlier waits for other tiles.
#pragma once
#include "nodes.cuh"
#include "segment_team.cuh"
#include "summaries.cuh"

namespace gpuscan {

template <class Spec> struct SegmentTotals : TileSegments<Spec> {
  using Base = TileSegments<Spec>;
  using Base::are_crowded, Base::bound, Base::first, Base::has_open_segment, Base::last, Base::tile, Base::within_tile;
  using Shape = typename Spec::Shape;
  static constexpr int kPositions = Shape::kPositions;
  static constexpr bool kHasSteps = Spec::kLevels > 0;

  // Whether a segment other than the line's first begins in the tile. Only the first is combined
  // onto the identity.
  GPUSCAN_INLINE bool restarts(Index begin) const { return Word(begin) < kPositions && tile.start() + begin > 0; }

  // In a crowded tile there is a job for each position, which finds any segment that begins there.
  GPUSCAN_INLINE int count() const { return are_crowded() ? kPositions : max(last - first, 0); }

  struct Job {
    Index segment, begin, end;
  };

  // Job -1 is the open segment. An empty job has a negative `begin`.
  GPUSCAN_INLINE Job job(int n) const {
    if (n < 0 ? !has_open_segment() : n >= count()) return {0, -1, -1};
    const bool searches = n >= 0 && are_crowded();
    const Index segment = searches ? segment_at<1>(tile.start() + n, tile.args.tensors.offsets(), first, last - first)
                                   : n < 0 ? last : first + n;
    const Job found{segment, bound(segment), bound(segment + 1)};
    return searches && found.begin != n ? Job{0, -1, -1} : found;
  }

  // A thread reads its later jobs one after another, so they should not each wait for memory.
  GPUSCAN_INLINE void prefetch_offsets() const {
    constexpr int kPerCacheLine = 128 / sizeof(typename Spec::Offsets::Type);
    const int n = Shape::kChunksPerLine + threadIdx.x * kPerCacheLine;
    if (kHasSteps && n < count()) prefetch_to_l2(tile.args.tensors.offsets() + first + n);
  }

  // Each chunk of a line takes a share of the jobs.
  static GPUSCAN_INLINE int first_share() { return threadIdx.x / Shape::kColumns % Shape::kChunksPerLine - kHasSteps; }

  // The segments that begin in the tile. The total so far of one that continues is left for `exchange`.
  GPUSCAN_INLINE void total_own(Job next, bool stores) const {
    if (are_crowded() && threadIdx.x == 0) tile.args.empties_left().raise();
#pragma unroll 1
    for (int n = first_share(); n < (stores ? count() : 0); n += Shape::kChunksPerLine) {
      const Index segment = next.segment, begin = next.begin, end = next.end;
      next = job(n + Shape::kChunksPerLine);
      const bool continues = kHasSteps && n < 0, is_first_node = restarts(begin);
      if (begin > end) tile.args.bad_offsets().raise();
      if (continues ? !is_first_node : begin < 0) continue;
      const int from = within_tile(begin), to = within_tile(end);
      for_own_chunks(tile, [&](unsigned chunk) {
        const Nodes<Spec> nodes{tile, int(chunk / Shape::kColumns / Shape::kChunksPerLine),
                                int(chunk % Shape::kColumns)};
        if (!tile.holds(nodes.row, nodes.column)) return;
        const auto total =
            RangeTotal<Spec>{nodes, int(segment), from, to, is_first_node, Spec::Operator::identity()}.totalled();
        if (continues) nodes.spare() = total;
        else store_segment(tile.args, {tile.args.tensors, tile.line(nodes.row, nodes.column), segment}, total, begin == end);
      });
    }
  }

  // Whether the open segment began in an earlier tile. Then only this tile's whole total matters.
  GPUSCAN_INLINE bool is_within_one_segment() const { return first == last && has_open_segment() && !restarts(bound(last)); }

  // Whether the first segment that ends in the tile began in an earlier one.
  GPUSCAN_INLINE bool closes_earlier_segment() const { return first < last && tile.step > 0 && bound(first) < 0; }

  // Publishes the tile's total, and leaves that segment's total so far in its place.
  template <Pass kPass> GPUSCAN_INLINE void exchange(const SegmentTeam<Spec>& team) const {
    const Nodes<Spec> nodes{tile, team.row(), team.column()};
    const bool ends_in_new_segment = has_open_segment() && restarts(bound(last));
    const StateOf<Spec> total{ends_in_new_segment ? nodes.spare() : nodes.kept(0, kPositions), ends_in_new_segment};
    if (kPass == Pass::totals) return team.publish(total);
    team.publish_highest(total);
    if (!closes_earlier_segment()) return;
    const unsigned first_step = max(tile.start() + bound(first), 0) / kPositions;
    const auto so_far = team.prefix(tile.step + (bound(first + 1) >= kPositions), first_step).value;
    __syncwarp();
    if (team.member == 0) nodes.spare() = so_far;
  }

  // A thread takes a line, so that as few warps as can be run it.
  GPUSCAN_INLINE void close_earlier_segment() const {
    const Nodes<Spec> nodes{tile, int(threadIdx.x / Shape::kColumns), int(threadIdx.x % Shape::kColumns)};
    if (!tile.holds(nodes.row, nodes.column)) return;
    const int end = within_tile(bound(first + 1)) % kPositions;  // a whole tile is already in the prefix
    const auto total = RangeTotal<Spec>{nodes, int(first), 0, end, false, nodes.spare()}.totalled();
    store_segment(tile.args, tile.global_at(nodes.row, nodes.column, first), total, false);
  }
};

// Up to the groups.
template <class Spec> GPUSCAN_INLINE void keep_nodes(Chunk<Spec>& chunk, unsigned n, const Tile<Spec>& tile) {
  using Shape = typename Spec::Shape;
  const Nodes<Spec> nodes{tile, chunk.row, chunk.column};
  auto total = Elements<Spec>::identity();
  if (chunk.has_work())
    total = chunk.template node<Shape::kChunk, false>(0, [&](int first, int count, StateOf<Spec> node) {
      if (count >= nodes.kLeaf) KeptNodes<Spec>::at((2 * first + count) / nodes.kLeaf - 1, n) = node.value;
    });
  nodes.template keep_above<Shape::kGroup, Shape::kColumns>(total.value, chunk.number * Shape::kChunk, Shape::kChunk,
                                                            true);
}

template <class Spec> GPUSCAN_INLINE void keep_nodes_above_groups(const Team<Spec>& team) {
  using Shape = typename Spec::Shape;
  constexpr int kCount = Shape::kGroup * Shape::kChunk;
  const Nodes<Spec> nodes{team.tile, team.row(), team.column()};
  const int first = team.member % Shape::kGroupsPerLine * kCount;
  nodes.template keep_above<Shape::kGroupsPerLine, 1>(nodes.kept(first, kCount), first, kCount,
                                                      team.member < Shape::kGroupsPerLine);
}

// The total of kLanes lanes that are kStride apart, in the first of them.
template <class Spec, int kLanes, int kStride, class Value> GPUSCAN_INLINE Value joined_with_lanes(Value total) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) total = Spec::Operator::combine(total, from_partner(total, distance * kStride));
  return total;
}

// As a plain reduction would, since it need keep no nodes. Their room holds the groups' totals.
template <Pass kPass, class Spec> GPUSCAN_INLINE void publish_whole_tile(const SegmentTeam<Spec>& team) {
  using Shape = typename Spec::Shape;
  auto group_total = [](int row, int column, unsigned group) -> auto& {
    return KeptNodes<Spec>::at(0, (row * Shape::kChunksPerLine + group) * Shape::kColumns + column);
  };
  Chunk<Spec> chunk(team.tile, threadIdx.x);
  await_loads(team.tile, typename Spec::Operands{});
  const int segment = TileSegments<Spec>{team.tile}.last;
  for (int& number : chunk.segments) number = segment;
  auto total = Spec::Operator::identity();
  if (chunk.has_work()) total = chunk.template node<Shape::kChunk, false>(0, [](int, int, StateOf<Spec>) {}).value;
  total = joined_with_lanes<Spec, Shape::kGroup, Shape::kColumns>(total);
  if (chunk.number % Shape::kGroup == 0) group_total(chunk.row, chunk.column, chunk.number / Shape::kGroup) = total;
  __syncthreads();
  if (!team.exists()) return;
  total = joined_with_lanes<Spec, Shape::kGroupsPerLine, 1>(group_total(team.row(), team.column(), team.member % Shape::kGroupsPerLine));
  const StateOf<Spec> whole{from_lane(total, threadIdx.x % 32 - team.member)};
  kPass == Pass::totals ? team.publish(whole) : team.publish_highest(whole);
}

template <class Spec, Pass kPass> GPUSCAN_INLINE void total_segments(const SegmentTotals<Spec>& segments) {
  using Shape = typename Spec::Shape;
  const Tile<Spec>& tile = segments.tile;
  const SegmentTeam<Spec> team(tile);
  if constexpr (Spec::kLevels > 0)
    if (segments.is_within_one_segment()) return publish_whole_tile<kPass>(team);
  const auto first_job = segments.job(segments.first_share());  // its loads travel with the shared tiles
  segments.prefetch_offsets();
  if constexpr (SegmentNumbers<Spec>::kAreKept) SegmentNumbers<Spec>::write(segments);
  with_own_chunks(tile, [&](Chunk<Spec>& chunk, unsigned n) { keep_nodes(chunk, n, tile); });
  if constexpr (Shape::kChunksPerLine > 1) __syncthreads();
  if constexpr (Shape::kGroupsPerLine > 1) {
    if (team.exists()) keep_nodes_above_groups(team);
    __syncthreads();
  }
  segments.total_own(first_job, kPass == Pass::whole);
  if constexpr (Spec::kLevels > 0) {
    __syncthreads();
    if (team.exists()) segments.template exchange<kPass>(team);
    if (kPass == Pass::whole && segments.closes_earlier_segment()) __syncthreads(), segments.close_earlier_segment();
  }
}

}  // namespace gpuscan
