// One tile, start to finish: fetch, total up the tree, hand prefixes down it, flush.
#pragma once
#include "chunk.cuh"
#include "segment_totals.cuh"
#include "team.cuh"

namespace gpuscan {

// Shared memory holds the planes, then one Span for each group. On the way up the tree, a group
// leaves its total in that span's `end`; on the way down, it finds its prefixes there.
template <class Call> constexpr int kGroups =
    Call::Shape::kChunksPerLine > 1 ? Call::Shape::kLines * Call::Shape::kGroupsPerLine : 0;
template <class Call> constexpr bool kTotalsSegments = Call::kReduce && Call::kOffsets;
template <class Call>
constexpr int kTreeBytes = kTotalsSegments<Call> ? KeptNodes<Call>::kBytes : kGroups<Call> * sizeof(Span<Call>);
template <class Call> constexpr int kClaimAt = kPlaneBytes<Call> + (kTreeBytes<Call> + 3) / 4 * 4;
template <class Call> constexpr int kSharedBytes = kClaimAt<Call> + (Call::kPersistent ? 4 : 0);

template <class Call> GPUSCAN_INLINE Span<Call>& group_span(int row, int column, unsigned group) {
  using Shape = typename Call::Shape;
  auto* spans = reinterpret_cast<Span<Call>*>(gpuscan_shared + kPlaneBytes<Call>);
  return spans[(row * Shape::kColumns + column) * Shape::kGroupsPerLine + group];
}

template <class Call>
GPUSCAN_INLINE void store_total(const Tile<Call>& tile, int row, int column, StateOf<Call> total) {
  using E = Elements<Call>;
  if (tile.holds(row, column)) E::store(tile.cell(row, column), E::combine(E::identity(), total).value);
}

// Chunks that need nothing of each other: they are whole lines, or there is no state.
template <class Call> GPUSCAN_INLINE void run_chunks_apart(const Tile<Call>& tile) {
  with_own_chunks(tile, [&](Chunk<Call>& chunk, unsigned) {
    if (!chunk.has_work()) return;
    if constexpr (Call::kReduce) store_total(tile, chunk.row, chunk.column, chunk.total());
    else chunk.store_inclusive(Elements<Call>::combine({chunk.initial}, chunk.template scan<false>({chunk.initial})));
  });
}

template <class Call, Pass kPass> constexpr bool kScans = !Call::kReduce && kPass != Pass::totals;

// From the totals of a line's groups to their spans.
template <class Call, Pass kPass> GPUSCAN_INLINE void join_groups(const Team<Call>& team) {
  using E = Elements<Call>;
  constexpr int kCount = Call::Shape::kGroupsPerLine;
  const Tile<Call>& tile = team.tile;
  Span<Call>& shared = group_span<Call>(team.row(), team.column(), team.member % kCount);
  const auto group_total = shared.end;
  auto total = sweep_up<Call, kCount>(group_total);
  constexpr bool kLooksBack = kPass == Pass::whole && Call::kLevels > 0;
  if (kPass != Pass::whole) team.publish(total);

  if constexpr (!kScans<Call, kPass>) {
    StateOf<Call> children[Team<Call>::kLevels];
    const bool is_root = kPass == Pass::whole && tile.is_last();
    if (kLooksBack) total = team.template climb<true>(total, children, is_root);
    if (is_root && team.member == 0) store_total(tile, team.row(), team.column(), total);
  } else {
    Span<Call> span;
    if (kLooksBack && tile.args.steps.value > 1) {
      span = team.look_back(total);
    } else {
      span.begin = kPass == Pass::local ? E::identity() : team.initial();
      span.end = E::combine(span.begin, total);
    }
    span = sweep_down<Call, kCount>(group_total, span);
    __syncwarp();
    if (team.member < kCount) shared = span;
  }
}

template <class Call, Pass kPass> GPUSCAN_INLINE void run_long_lines(const Tile<Call>& tile) {
  using Shape = typename Call::Shape;
  Chunk<Call> chunk(tile, threadIdx.x);
  Span<Call>& shared = group_span<Call>(chunk.row, chunk.column, chunk.number / Shape::kGroup);
  await_planes(tile, typename Call::Operands{});
  const auto total = chunk.has_work() ? chunk.total() : Elements<Call>::identity();
  const auto group_total = sweep_up<Call, Shape::kGroup, Shape::kColumns>(total);
  if (chunk.number % Shape::kGroup == 0) shared.end = group_total;
  __syncthreads();
  const Team<Call> team(tile);
  if (team.exists()) join_groups<Call, kPass>(team);
  if constexpr (kScans<Call, kPass>) {
    __syncthreads();
    const Span<Call> span = sweep_down<Call, Shape::kGroup, Shape::kColumns>(total, shared);
    if (!chunk.has_work()) return;
    chunk.template scan<true>(span.begin);
    chunk.store_inclusive(span.end);
  }
}

template <class Call, Pass kPass> GPUSCAN_INLINE void run_tile(const Tile<Call>& tile) {
  GPUSCAN_ASSUME(threadIdx.x < Call::Shape::kThreads);
  const Arguments<Call>& args = tile.args;
  const Index length = tile.view().length;
  fetch(tile, length, typename Call::Mask{});
  fetch(tile, length, typename Call::Inputs{});
  fetch(tile, length, typename Call::Resets{});
  // A tile waits for the slowest load among those before it. Loads that hit L2 are never slow.
  if (!Call::kReduce && threadIdx.x + 32 >= Call::Shape::kThreads && args.prefetch_distance > 0 &&
      tile.number + args.prefetch_distance < args.tiles) {
    const Tile<Call> ahead(args, tile.number + args.prefetch_distance);
    prefetch(ahead, typename Call::Mask{});
    prefetch(ahead, typename Call::Inputs{});
    prefetch(ahead, typename Call::Resets{});
  }
  if constexpr (Call::kOffsets) await_previous_kernel(), let_next_kernel_start();
  if constexpr (kTotalsSegments<Call>) total_segments<Call, kPass>(tile);
  else if constexpr (Call::Shape::kChunksPerLine == 1 || Call::kElementwise) run_chunks_apart(tile);
  else run_long_lines<Call, kPass>(tile);
  if constexpr (kScans<Call, kPass>) flush(tile, typename Call::Outputs{});
}

}  // namespace gpuscan
