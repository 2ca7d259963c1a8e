// One tile, start to finish: load, up-sweep, look-back, down-sweep, store.
#pragma once
#include "chunk.cuh"
#include "segment_totals.cuh"
#include "team.cuh"
#include "transform.cuh"

#define GPUSCAN_TILE_KERNEL __global__ __launch_bounds__(Spec::Shape::kThreads, Spec::kBlocksPerSm)

namespace gpuscan {

// Shared memory has a Prefixes for each group. In the up-sweep a group leaves its total in `through`.
// In the down-sweep it reads its prefixes from there, or in a transform the whole line's total.
template <class Spec> constexpr int kGroups =
    Spec::Shape::kChunksPerLine > 1 ? Spec::Shape::kLines * Spec::Shape::kGroupsPerLine : 0;
template <class Spec> constexpr bool kTotalsSegments = Spec::kTotals && Spec::kOffsets;
template <class Spec>
constexpr int kTreeBytes = kTotalsSegments<Spec> ? KeptNodes<Spec>::kBytes : kGroups<Spec> * sizeof(Prefixes<Spec>);
template <class Spec> constexpr int kClaimAt = kTreeAt<Spec> + (kTreeBytes<Spec> + 3) / 4 * 4;
template <class Spec> constexpr int kSharedBytes = kClaimAt<Spec> + (Spec::kPersistent ? 4 : 0);

template <class Spec> GPUSCAN_INLINE Prefixes<Spec>& group_prefixes(int row, int column, unsigned group) {
  using Shape = typename Spec::Shape;
  auto* all = reinterpret_cast<Prefixes<Spec>*>(gpuscan_shared + kTreeAt<Spec>);
  return all[(row * Shape::kColumns + column) * Shape::kGroupsPerLine + group];
}

template <class Spec>
GPUSCAN_INLINE void store_total(const Tile<Spec>& tile, int row, int column, StateOf<Spec> total) {
  using E = Elements<Spec>;
  const Position past_the_end{tile.view().length};
  if (tile.holds(row, column)) E::store(tile.global_at(row, column), E::combine(E::identity(), total).value, past_the_end);
}

// For chunks that are independent: each is a whole line, or the operator has no state.
template <class Spec> GPUSCAN_INLINE void run_independent_chunks(const Tile<Spec>& tile) {
  with_own_chunks(tile, [&](Chunk<Spec>& chunk, unsigned) {
    if (!chunk.has_work()) return;
    if constexpr (Spec::kReduce) store_total(tile, chunk.row, chunk.column, chunk.total());
    else if constexpr (Spec::kTotals) finish_with_total(tile, chunk, chunk.total(), true);
    else chunk.store_inclusive(Elements<Spec>::combine({chunk.initial}, chunk.template scan<false>({chunk.initial})));
  });
}

// Whether the pass gives a result for each element. That of segments decides tile by tile.
template <class Spec, Pass kPass>
constexpr bool kFinishes = !Spec::kReduce && kPass != Pass::totals &&
                           !(Spec::kTotals && kPass == Pass::whole && (Spec::kLevels > 0 || Spec::kOffsets));
// Whether the pass needs the nodes of the up-sweep, and not just its total.
template <class Spec, Pass kPass> constexpr bool kSweepsDown = Spec::kScan && kFinishes<Spec, kPass>;

// From the totals of a line's groups to the prefixes before and through each.
template <class Spec, Pass kPass> GPUSCAN_INLINE void join_groups(const Team<Spec>& team) {
  using E = Elements<Spec>;
  constexpr int kCount = Spec::Shape::kGroupsPerLine;
  const Tile<Spec>& tile = team.tile;
  Prefixes<Spec>& shared = group_prefixes<Spec>(team.row(), team.column(), team.member % kCount);
  using Groups = Lanes<Spec, kCount>;
  const auto node = kSweepsDown<Spec, kPass> ? Groups::sweep_up(shared.through) : Groups::total_in_first(shared.through);
  auto total = Groups::from_member(node, kSweepsDown<Spec, kPass> ? kCount - 1 : 0);
  constexpr bool kLooksBack = kPass == Pass::whole && Spec::kLevels > 0;
  if (kPass == Pass::totals || kPass == Pass::local) team.publish(total);

  if constexpr (!kFinishes<Spec, kPass>) {
    const bool is_root = kPass == Pass::whole && tile.is_last();
    if (kLooksBack) total = team.total_of_line(total, is_root);
    if constexpr (Spec::kReduce) {
      if (is_root && team.member == 0) store_total(tile, team.row(), team.column(), total);
    } else if (is_root) {
      team.publish(total);  // for Pass::finish; no tile reads the last one's slot before then
    }
  } else if constexpr (Spec::kTransform) {
    if (kPass == Pass::cluster) total = team.total_of_cluster(total);
    if (kPass == Pass::finish) total = team.await(tile.step + 1 - tile.args.steps.value);
    __syncwarp();
    if (team.member < kCount) shared.through = total;
  } else {
    Prefixes<Spec> prefixes;
    if (kLooksBack && tile.args.steps.value > 1) {
      prefixes = team.look_back(total);
    } else {
      prefixes.before = kPass == Pass::local ? E::identity() : team.initial();
      prefixes.through = E::combine(prefixes.before, total);
    }
    prefixes = Groups::sweep_down(node, prefixes);
    __syncwarp();
    if (team.member < kCount) shared = prefixes;
  }
}

template <class Spec, Pass kPass> GPUSCAN_INLINE void run_long_lines(const Tile<Spec>& tile) {
  using Shape = typename Spec::Shape;
  Chunk<Spec> chunk(tile, threadIdx.x);
  Prefixes<Spec>& shared = group_prefixes<Spec>(chunk.row, chunk.column, chunk.number / Shape::kGroup);
  await_loads(tile, typename Spec::Operands{});
  auto total = Elements<Spec>::identity();
  chunk.with_fast_path([&]() GPUSCAN_INLINE_LAMBDA {
    if (chunk.has_work() && kPass != Pass::finish) total = chunk.total();
  });
  using Group = Lanes<Spec, Shape::kGroup, Shape::kColumns>;
  if constexpr (kPass != Pass::finish) {
    total = kSweepsDown<Spec, kPass> ? Group::sweep_up(total) : Group::total_in_first(total);
    if (kSweepsDown<Spec, kPass> ? Group::is_last() : Group::member() == 0) shared.through = total;
    __syncthreads();
  }
  const Team<Spec> team(tile);
  if (team.exists()) join_groups<Spec, kPass>(team);
  if constexpr (kFinishes<Spec, kPass>) __syncthreads();
  if constexpr (kFinishes<Spec, kPass> && Spec::kTransform) {
    if (chunk.has_work()) finish_with_total(tile, chunk, shared.through, chunk.start == 0);
  } else if constexpr (kFinishes<Spec, kPass>) {
    const Prefixes<Spec> prefixes = Group::sweep_down(total, shared);
    chunk.with_fast_path([&]() GPUSCAN_INLINE_LAMBDA {
      if (!chunk.has_work()) return;
      chunk.template scan<true>(prefixes.before);
      chunk.store_inclusive(prefixes.through);
    });
  }
}

template <class Spec, Pass kPass> GPUSCAN_INLINE void run_tile(const Tile<Spec>& tile) {
  GPUSCAN_ASSUME(threadIdx.x < Spec::Shape::kThreads);
  load_inputs(tile);
  if constexpr (kFinishes<Spec, kPass> && kPass != Pass::finish) prefetch_later_tile(tile);
  if constexpr (Spec::kOffsets) await_previous_kernel(), let_next_kernel_start();
  if constexpr (kTotalsSegments<Spec>) {
    const SegmentTotals<Spec> segments{{tile}};
    total_segments<Spec, kPass>(segments);
    if constexpr (Spec::kTransform && kPass == Pass::whole) finish_closed_segments(segments);
  } else if constexpr (Spec::Shape::kChunksPerLine == 1 || Spec::kElementwise) {
    if constexpr (SegmentNumbers<Spec>::kAreKept) SegmentNumbers<Spec>::write({tile});
    run_independent_chunks(tile);
  } else {
    run_long_lines<Spec, kPass>(tile);
  }
  if constexpr (kFinishes<Spec, kPass>) store_operands(tile, typename Spec::Outputs{});
}

}  // namespace gpuscan
