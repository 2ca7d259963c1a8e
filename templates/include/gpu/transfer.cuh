// Copies a tile's operands between global and shared memory. Where a shared tile reaches beyond the
// tensor, it may hold anything.
#pragma once
#include "covering.cuh"
#include "realign.cuh"

namespace gpuscan {

enum class Loads { plain, evict_first, streaming };  // see `Tiling` in gpuscan/backends/cuda/tiles.py

template <class Spec, class Mask, class ThreadCopy> GPUSCAN_INLINE bool is_kept(const ThreadCopy& copy, int move) {
  return *staged<Spec, Mask>(copy.coord(move));
}

template <Loads kLoads, class Spec, class Copy, class... Masks>
GPUSCAN_INLINE void load_by(const Copy& copy, List<Masks...>) {
  using Unit = typename Copy::Unit;
  constexpr int kMoves = Copy::kMoves;
  // Without asynchronous copies, a batch of loads is in flight before the first is stored.
  constexpr bool kIsVector = sizeof(Unit) == 16, kStreamingLoads = kIsVector && kLoads == Loads::streaming;
  constexpr bool kAsync = kCopiesAsync<Unit> && !kStreamingLoads;
  constexpr int kBatch = kAsync ? 1 : kStreamingLoads ? 8 : sizeof(Unit) > 4 ? 4 : 16;
#pragma unroll
  for (int first = 0; first < kMoves; first += kBatch) {
    Unit held[kBatch] = {};
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move) {
      const bool wanted = copy.is_inside(move) && (is_kept<Spec, Masks>(copy, move) && ...);
      if constexpr (kAsync && kIsVector && kLoads == Loads::evict_first)
        copy_async_evict_first(copy.in_shared(move), copy.in_global(move), wanted);
      else if constexpr (kAsync) copy_async(copy.in_shared(move), copy.in_global(move), wanted);
      else if constexpr (kStreamingLoads)
        load_streaming(held[move - first], copy.in_global(move), wanted, copy.tile.args.evicts_first);
      else if (wanted) held[move - first] = *copy.in_global(move);
    }
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      if (!kAsync && copy.is_in_tile(move)) *copy.in_shared(move) = held[move - first];
  }
}

template <class Spec, class O> GPUSCAN_INLINE void load_covering_vectors(const GlobalTile<Spec, O>& global) {
  constexpr Loads kLoads = Spec::kLoads == Loads::streaming ? Loads::plain : Spec::kLoads;  // it would spill
  const CoveringCopy<Spec, O> copy{global};
  if (copy.reaches_cut_vector()) copy.load_with_cut_vector();
  else load_by<kLoads, Spec>(copy, List<>{});
}

// An element that no one instruction can move goes in slices, so that neighbouring threads still
// touch neighbouring memory.
template <class O> using SliceOf = Vector<char, alignment_of(sizeof(typename O::Type))>;
template <class O> constexpr int kSlices = sizeof(typename O::Type) / sizeof(SliceOf<O>);

template <bool kLoads, class Spec, class O, class... Masks>
GPUSCAN_INLINE void copy_by_slices(const GlobalTile<Spec, O>& global, List<Masks...>) {
  using S = SharedTile<Spec, O>;
#pragma unroll 4
  for (unsigned n = threadIdx.x; n < S::kElements * kSlices<O>; n += Spec::Shape::kThreads) {
    const Coord coord = S::coord(n / kSlices<O>);
    const int step = Spec::kReverse ? Spec::Shape::kPositions - 1 - coord.position : coord.position;
    const bool wanted = global.tile.holds(coord.row, coord.column) && step < global.positions &&
                        (*staged<Spec, Masks>(coord) && ...);
    const Index offset = global.corner + global.distance(coord) + global.multi_stride_offset(coord.position);
    auto* in_global = reinterpret_cast<SliceOf<O>*>(global.data() + offset) + n % kSlices<O>;
    auto* in_shared = reinterpret_cast<SliceOf<O>*>(staged<Spec, O>(coord)) + n % kSlices<O>;
    if constexpr (!kLoads) store_if(wanted, in_global, *in_shared);
    else if constexpr (kCopiesAsync<SliceOf<O>>) copy_async(in_shared, in_global, wanted);
    else if (wanted) *in_shared = *in_global;
  }
}

// How a staged operand gets into shared memory.
enum class LoadPolicy {
  from_table,         // a static mask, which is compiled into the kernel
  slices,             // elements that no single instruction can move
  kept_elements,      // one by one, leaving out those that a static mask drops
  covering_vectors,   // the aligned vectors that cover each run; threads read it where it falls
  vectors_or_slid,    // vectors if aligned; else covering vectors, which `realign` slides into place
  vectors_or_single,  // vectors if aligned; else one by one
};

template <class Spec, class O>
constexpr LoadPolicy kLoadPolicy = O::kRole == Role::static_mask           ? LoadPolicy::from_table
                                   : kSlices<O> > 1                        ? LoadPolicy::slices
                                   : kSkipsDropped<Spec, O>                ? LoadPolicy::kept_elements
                                   : SharedTile<Spec, O>::kStaysUnaligned  ? LoadPolicy::covering_vectors
                                   : kRealigns<Spec, O>                    ? LoadPolicy::vectors_or_slid
                                                                           : LoadPolicy::vectors_or_single;

template <class Spec, class O> GPUSCAN_INLINE void load_operand(const Tile<Spec>& tile, Index length) {
  if constexpr (O::kStaged) {
    constexpr LoadPolicy kPolicy = kLoadPolicy<Spec, O>;
    const GlobalTile<Spec, O> global(tile, length);
    if constexpr (kPolicy == LoadPolicy::from_table) {
      const ThreadCopy<Spec, O, 1> copy{global};
#pragma unroll 4
      for (int move = 0; move < copy.kMoves; ++move)
        if (copy.is_inside(move)) copy.in_shared(move)->at[0] = Spec::keeps(copy.offset(move));
      __syncthreads();
    } else if constexpr (kPolicy == LoadPolicy::slices) {
      copy_by_slices<true>(global, Either<kSkipsDropped<Spec, O>, typename Spec::Mask, List<>>{});
    } else if constexpr (kPolicy == LoadPolicy::kept_elements) {
      load_by<Spec::kLoads, Spec>(ThreadCopy<Spec, O, 1>{global}, typename Spec::Mask{});
    } else if constexpr (kPolicy == LoadPolicy::covering_vectors) {
      load_covering_vectors(global);
    } else if (global.is_aligned()) {
      load_by<Spec::kLoads, Spec>(ThreadCopy<Spec, O, SharedTile<Spec, O>::kVector>{global}, List<>{});
    } else if constexpr (kPolicy == LoadPolicy::vectors_or_slid) {
      load_covering_vectors(global);
    } else {
      load_by<Spec::kLoads, Spec>(ThreadCopy<Spec, O, 1>{global}, List<>{});
    }
  }
}

template <class Spec, class... Os>
GPUSCAN_INLINE void load_operands(const Tile<Spec>& tile, Index length, List<Os...>) {
  (load_operand<Spec, Os>(tile, length), ...);
}

// The mask is first, since a static one decides which inputs are read.
template <class Spec> GPUSCAN_INLINE void load_inputs(const Tile<Spec>& tile) {
  load_operands(tile, tile.view().length, typename Spec::Mask{});
  load_operands(tile, tile.view().length, typename Spec::Inputs{});
  load_operands(tile, tile.view().length, typename Spec::Resets{});
}

template <class Spec, class... Os> GPUSCAN_INLINE void await_loads(const Tile<Spec>& tile, List<Os...>) {
  if constexpr (kSharedTileBytes<Spec> > 0 || Spec::kNumbersSegments) await_copies();
  if ((false | ... | realign<Spec, Os>(tile))) __syncthreads();
}

// One warp asks for each cache line.
template <class Spec, class O> GPUSCAN_INLINE void prefetch_operand(const Tile<Spec>& tile) {
  using S = SharedTile<Spec, O>;
  if constexpr (O::kStaged && O::kDense && !O::kMultiStride && !Spec::kStaticMask) {
    // The rows of a thin tile lie together in memory, and those of a wide one apart.
    constexpr int kSide = S::kAlongRows ? Spec::Shape::kRows : S::kAlongColumns && !S::kPacked ? S::kColumns : 1;
    constexpr int kLine = min(power_of_two_below(128 / S::kSize), kSide >= 32 ? kSide : S::kElements);
    const ThreadCopy<Spec, O, kLine, 32> copy{{tile, tile.view().length}};
#pragma unroll
    for (int move = 0; move < copy.kMoves; ++move)
      if (copy.is_inside(move)) prefetch_to_l2(copy.in_global(move));
  }
}

template <class Spec, class... Os> GPUSCAN_INLINE void prefetch(const Tile<Spec>& tile, List<Os...>) {
  (prefetch_operand<Spec, Os>(tile), ...);
}

// A tile waits for its own loads, and a look-back for the slowest load of any earlier tile. So the last
// warp prefetches a later tile into L2, where no load is slow.
template <class Spec> GPUSCAN_INLINE void prefetch_later_tile(const Tile<Spec>& tile) {
  const Arguments<Spec>& args = tile.args;
  if (threadIdx.x + 32 < Spec::Shape::kThreads || args.prefetch_distance == 0) return;
  if (tile.number + args.prefetch_distance >= args.tiles) return;
  const Tile<Spec> later(args, tile.number + args.prefetch_distance);
  prefetch(later, typename Spec::Mask{});
  prefetch(later, typename Spec::Inputs{});
  prefetch(later, typename Spec::Resets{});
  if constexpr (Spec::kOrder)
    for (int position = threadIdx.x % 32 * 32; position < later.positions_of(later.view().length); position += 32 * 32)
      prefetch_to_l2(later.view().order + max(later.origin(later.view().length), 0) + position);
}

template <class ThreadCopy> GPUSCAN_INLINE void store_by(const ThreadCopy& copy) {
  constexpr int kMoves = ThreadCopy::kMoves, kBatch = sizeof(typename ThreadCopy::Unit) > 4 ? 4 : 8;
#pragma unroll
  for (int first = 0; first < kMoves; first += kBatch) {
    typename ThreadCopy::Unit held[kBatch] = {};
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      if (copy.is_in_tile(move)) held[move - first] = *copy.in_shared(move);
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      store_if(copy.is_inside(move), copy.in_global(move), held[move - first]);
  }
}

template <class Spec, class O> GPUSCAN_INLINE void store_operand(const Tile<Spec>& tile) {
  if constexpr (O::kStaged) {
    const GlobalTile<Spec, O> global(tile, tile.view().results.value);
    if constexpr (kSlices<O> > 1) copy_by_slices<false>(global, List<>{});
    else if (global.is_aligned()) store_by(ThreadCopy<Spec, O, SharedTile<Spec, O>::kVector>{global});
    else if constexpr (kSlidesToStore<Spec, O>) store_slid_vectors(global);
    else store_by(ThreadCopy<Spec, O, 1>{global});
  }
}

template <class Spec, class... Os> GPUSCAN_INLINE void store_operands(const Tile<Spec>& tile, List<Os...>) {
  if constexpr ((Os::kStaged || ...)) __syncthreads();
  (store_operand<Spec, Os>(tile), ...);
}

}  // namespace gpuscan
