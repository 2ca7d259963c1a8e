// Moving planes between global and shared memory: by vectors where that can be done, else by
// single elements. Spots outside the tensor may hold anything.
#pragma once
#include "realign.cuh"

namespace gpuscan {

template <class Call, class Mask, class Walk> GPUSCAN_INLINE bool is_kept(const Walk& walk, int move) {
  return *staged<Call, Mask>(walk.spot(move));
}

template <class Call, class O, int kWidth, class... Masks>
GPUSCAN_INLINE void fetch_by(const Walk<Call, O, kWidth>& walk, List<Masks...>) {
  using Piece = typename Walk<Call, O, kWidth>::Piece;
  constexpr int kMoves = Walk<Call, O, kWidth>::kMoves;
  // Without asynchronous copies, a batch of loads is in flight before the first is stored.
  constexpr bool kStreams = Call::kStreams && sizeof(Piece) == 16, kAsync = kCopiesAsync<Piece> && !kStreams;
  constexpr int kBatch = kAsync ? 1 : kStreams ? 8 : sizeof(Piece) > 4 ? 4 : 16;
#pragma unroll
  for (int first = 0; first < kMoves; first += kBatch) {
    Piece held[kBatch] = {};
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move) {
      const bool wanted = walk.is_inside(move) && (is_kept<Call, Masks>(walk, move) && ...);
      if constexpr (kAsync) copy_async(walk.in_shared(move), walk.in_global(move), wanted);
      else if constexpr (kStreams)
        load_streaming(held[move - first], walk.in_global(move), wanted, walk.tile.args.spares_l2);
      else if (wanted) held[move - first] = *walk.in_global(move);
    }
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      if (!kAsync && walk.is_in_plane(move)) *walk.in_shared(move) = held[move - first];
  }
}

// An element that no one instruction can move goes in parts, so that neighbouring threads still
// touch neighbouring memory.
template <class O> using PartOf = Vector<char, alignment_of(sizeof(typename O::Type))>;
template <class O> constexpr int kParts = sizeof(typename O::Type) / sizeof(PartOf<O>);

template <bool kFetches, class Call, class O, class... Masks>
GPUSCAN_INLINE void move_by_parts(const Window<Call, O>& window, List<Masks...>) {
  using P = Plane<Call, O>;
#pragma unroll 4
  for (unsigned n = threadIdx.x; n < P::kElements * kParts<O>; n += Call::Shape::kThreads) {
    const Spot spot = P::spot(n / kParts<O>);
    const int step = Call::kReverse ? Call::Shape::kPositions - 1 - spot.position : spot.position;
    const bool wanted = window.tile.holds(spot.row, spot.column) && step < window.positions &&
                        (*staged<Call, Masks>(spot) && ...);
    const Index offset = window.corner + window.distance(spot) + window.folded_offset(spot.position);
    auto* in_global = reinterpret_cast<PartOf<O>*>(window.data() + offset) + n % kParts<O>;
    auto* in_shared = reinterpret_cast<PartOf<O>*>(staged<Call, O>(spot)) + n % kParts<O>;
    if constexpr (!kFetches) store_if(wanted, in_global, *in_shared);
    else if constexpr (kCopiesAsync<PartOf<O>>) copy_async(in_shared, in_global, wanted);
    else if (wanted) *in_shared = *in_global;
  }
}

template <class Call, class O> GPUSCAN_INLINE void fetch_plane(const Tile<Call>& tile, Index length) {
  if constexpr (O::kStaged) {
    const Window<Call, O> window(tile, length);
    if constexpr (O::kRole == Role::static_mask) {
      const Walk<Call, O, 1> walk{window};
#pragma unroll 4
      for (int move = 0; move < walk.kMoves; ++move)
        if (walk.is_inside(move)) walk.in_shared(move)->at[0] = Call::keeps(walk.offset(move));
      __syncthreads();
    } else if constexpr (kParts<O> > 1) {
      if constexpr (kSkipsDropped<Call, O>) move_by_parts<true>(window, typename Call::Mask{});
      else move_by_parts<true>(window, List<>{});
    } else if constexpr (kSkipsDropped<Call, O>) {
      fetch_by(Walk<Call, O, 1>{window}, typename Call::Mask{});
    } else if constexpr (Plane<Call, O>::kKeepsSkew) {
      fetch_covering_vectors(window);
    } else if (window.is_aligned()) {
      fetch_by(Walk<Call, O, Plane<Call, O>::kVector>{window}, List<>{});
    } else if constexpr (kRealigns<Call, O>) {
      fetch_covering_vectors(window);
    } else {
      fetch_by(Walk<Call, O, 1>{window}, List<>{});
    }
  }
}

template <class Call, class... Os>
GPUSCAN_INLINE void fetch(const Tile<Call>& tile, Index length, List<Os...>) {
  (fetch_plane<Call, Os>(tile, length), ...);
}

template <class Call, class... Os> GPUSCAN_INLINE void await_planes(const Tile<Call>& tile, List<Os...>) {
  if constexpr (kPlaneBytes<Call> > 0) await_copies();
  if ((false | ... | realign<Call, Os>(tile))) __syncthreads();
}

// One warp asks for each cache line.
template <class Call, class O> GPUSCAN_INLINE void prefetch_plane(const Tile<Call>& tile) {
  using P = Plane<Call, O>;
  if constexpr (O::kStaged && O::kDense && !O::kFolded && !Call::kStaticMask) {
    // The rows of a thin tile lie together in memory, and those of a wide one apart.
    constexpr int kSide = P::kDown ? Call::Shape::kRows : P::kAcross && !P::kPacked ? P::kColumns : 1;
    constexpr int kLine = min(power_of_two_below(128 / P::kSize), kSide >= 32 ? kSide : P::kElements);
    const Walk<Call, O, kLine, 32> walk{{tile, tile.view().length}};
#pragma unroll
    for (int move = 0; move < walk.kMoves; ++move)
      if (walk.is_inside(move)) prefetch_to_l2(walk.in_global(move));
  }
}

template <class Call, class... Os> GPUSCAN_INLINE void prefetch(const Tile<Call>& tile, List<Os...>) {
  (prefetch_plane<Call, Os>(tile), ...);
}

template <class Walk> GPUSCAN_INLINE void flush_by(const Walk& walk) {
  constexpr int kMoves = Walk::kMoves, kBatch = sizeof(typename Walk::Piece) > 4 ? 4 : 8;
#pragma unroll
  for (int first = 0; first < kMoves; first += kBatch) {
    typename Walk::Piece held[kBatch] = {};
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      if (walk.is_in_plane(move)) held[move - first] = *walk.in_shared(move);
#pragma unroll
    for (int move = first; move < min(first + kBatch, kMoves); ++move)
      store_if(walk.is_inside(move), walk.in_global(move), held[move - first]);
  }
}

template <class Call, class O> GPUSCAN_INLINE void flush_plane(const Tile<Call>& tile) {
  if constexpr (O::kStaged) {
    const Window<Call, O> window(tile, tile.view().results.value);
    if constexpr (kParts<O> > 1) move_by_parts<false>(window, List<>{});
    else if (window.is_aligned()) flush_by(Walk<Call, O, Plane<Call, O>::kVector>{window});
    else flush_by(Walk<Call, O, 1>{window});
  }
}

template <class Call, class... Os> GPUSCAN_INLINE void flush(const Tile<Call>& tile, List<Os...>) {
  if constexpr ((Os::kStaged || ...)) __syncthreads();
  (flush_plane<Call, Os>(tile), ...);
}

}  // namespace gpuscan
