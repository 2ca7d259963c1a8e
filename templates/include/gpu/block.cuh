// One tile, start to finish: load, up-sweep, look-back, down-sweep, store.
#pragma once
#include "chunk.cuh"
#include "segment_totals.cuh"
#include "team.cuh"

#define GPUSCAN_TILE_KERNEL __global__ __launch_bounds__(Spec::Shape::kThreads, Spec::kBlocksPerSm)

namespace gpuscan {

// Shared memory holds the operands' tiles, and then a Prefixes for each group. In the up-sweep a group
// leaves its total in `through`, and in the down-sweep it reads its prefixes from there.
template <class Spec> constexpr int kGroups =
    Spec::Shape::kChunksPerLine > 1 ? Spec::Shape::kLines * Spec::Shape::kGroupsPerLine : 0;
template <class Spec> constexpr bool kTotalsSegments = Spec::kReduce && Spec::kOffsets;
template <class Spec>
constexpr int kTreeBytes = kTotalsSegments<Spec> ? KeptNodes<Spec>::kBytes : kGroups<Spec> * sizeof(Prefixes<Spec>);
template <class Spec> constexpr int kClaimAt = kSharedTileBytes<Spec> + (kTreeBytes<Spec> + 3) / 4 * 4;
template <class Spec> constexpr int kSharedBytes = kClaimAt<Spec> + (Spec::kPersistent ? 4 : 0);

template <class Spec> GPUSCAN_INLINE Prefixes<Spec>& group_prefixes(int row, int column, unsigned group) {
  using Shape = typename Spec::Shape;
  auto* all = reinterpret_cast<Prefixes<Spec>*>(gpuscan_shared + kSharedTileBytes<Spec>);
  return all[(row * Shape::kColumns + column) * Shape::kGroupsPerLine + group];
}

template <class Spec>
GPUSCAN_INLINE void store_total(const Tile<Spec>& tile, int row, int column, StateOf<Spec> total) {
  using E = Elements<Spec>;
  if (tile.holds(row, column)) E::store(tile.global_at(row, column), E::combine(E::identity(), total).value);
}

// For chunks that are independent: each is a whole line, or the operator has no state.
template <class Spec> GPUSCAN_INLINE void run_independent_chunks(const Tile<Spec>& tile) {
  with_own_chunks(tile, [&](Chunk<Spec>& chunk, unsigned) {
    if (!chunk.has_work()) return;
    if constexpr (Spec::kReduce) store_total(tile, chunk.row, chunk.column, chunk.total());
    else chunk.store_inclusive(Elements<Spec>::combine({chunk.initial}, chunk.template scan<false>({chunk.initial})));
  });
}

template <class Spec, Pass kPass> constexpr bool kScans = !Spec::kReduce && kPass != Pass::totals;

// From the totals of a line's groups to the prefixes before and through each.
template <class Spec, Pass kPass> GPUSCAN_INLINE void join_groups(const Team<Spec>& team) {
  using E = Elements<Spec>;
  constexpr int kCount = Spec::Shape::kGroupsPerLine;
  const Tile<Spec>& tile = team.tile;
  Prefixes<Spec>& shared = group_prefixes<Spec>(team.row(), team.column(), team.member % kCount);
  const auto group_total = shared.through;
  auto total = sweep_up<Spec, kCount>(group_total);
  constexpr bool kLooksBack = kPass == Pass::whole && Spec::kLevels > 0;
  if (kPass != Pass::whole) team.publish(total);

  if constexpr (!kScans<Spec, kPass>) {
    StateOf<Spec> children[Team<Spec>::kLevels];
    const bool is_root = kPass == Pass::whole && tile.is_last();
    if (kLooksBack) total = team.template climb<true>(total, children, is_root);
    if (is_root && team.member == 0) store_total(tile, team.row(), team.column(), total);
  } else {
    Prefixes<Spec> prefixes;
    if (kLooksBack && tile.args.steps.value > 1) {
      prefixes = team.look_back(total);
    } else {
      prefixes.before = kPass == Pass::local ? E::identity() : team.initial();
      prefixes.through = E::combine(prefixes.before, total);
    }
    prefixes = sweep_down<Spec, kCount>(group_total, prefixes);
    __syncwarp();
    if (team.member < kCount) shared = prefixes;
  }
}

template <class Spec, Pass kPass> GPUSCAN_INLINE void run_long_lines(const Tile<Spec>& tile) {
  using Shape = typename Spec::Shape;
  Chunk<Spec> chunk(tile, threadIdx.x);
  Prefixes<Spec>& shared = group_prefixes<Spec>(chunk.row, chunk.column, chunk.number / Shape::kGroup);
  await_loads(tile, typename Spec::Operands{});
  const auto total = chunk.has_work() ? chunk.total() : Elements<Spec>::identity();
  const auto group_total = sweep_up<Spec, Shape::kGroup, Shape::kColumns>(total);
  if (chunk.number % Shape::kGroup == 0) shared.through = group_total;
  __syncthreads();
  const Team<Spec> team(tile);
  if (team.exists()) join_groups<Spec, kPass>(team);
  if constexpr (kScans<Spec, kPass>) {
    __syncthreads();
    const Prefixes<Spec> prefixes = sweep_down<Spec, Shape::kGroup, Shape::kColumns>(total, shared);
    auto scan_chunk = [&]() GPUSCAN_INLINE_LAMBDA {
      if (!chunk.has_work()) return;
      chunk.template scan<true>(prefixes.before);
      chunk.store_inclusive(prefixes.through);
    };
    // Offsets leave few instructions to spare. So warps that lack the line's end take a copy of the
    // scan that does not ask of each element whether it should write the carry.
    if constexpr (Spec::kOffsets && decltype(chunk.cursors)::kWritesLast)
      if (__all_sync(0xffffffffu, chunk.cursors.last == Shape::kChunk)) return chunk.cursors.last = Shape::kChunk, scan_chunk();
    scan_chunk();
  }
}

template <class Spec, Pass kPass> GPUSCAN_INLINE void run_tile(const Tile<Spec>& tile) {
  GPUSCAN_ASSUME(threadIdx.x < Spec::Shape::kThreads);
  const Arguments<Spec>& args = tile.args;
  const Index length = tile.view().length;
  load_operands(tile, length, typename Spec::Mask{});
  load_operands(tile, length, typename Spec::Inputs{});
  load_operands(tile, length, typename Spec::Resets{});
  // The look-back waits for the slowest load of any earlier tile, so the last warp prefetches a later
  // tile into L2, where no load is slow.
  if (!Spec::kReduce && threadIdx.x + 32 >= Spec::Shape::kThreads && args.prefetch_distance > 0 &&
      tile.number + args.prefetch_distance < args.tiles) {
    const Tile<Spec> ahead(args, tile.number + args.prefetch_distance);
    prefetch(ahead, typename Spec::Mask{});
    prefetch(ahead, typename Spec::Inputs{});
    prefetch(ahead, typename Spec::Resets{});
  }
  if constexpr (Spec::kOffsets) await_previous_kernel(), let_next_kernel_start();
  if constexpr (kTotalsSegments<Spec>) total_segments<Spec, kPass>(tile);
  else if constexpr (Spec::Shape::kChunksPerLine == 1 || Spec::kElementwise) run_independent_chunks(tile);
  else run_long_lines<Spec, kPass>(tile);
  if constexpr (kScans<Spec, kPass>) store_operands(tile, typename Spec::Outputs{});
}

}  // namespace gpuscan
