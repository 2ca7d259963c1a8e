// Loads misaligned runs at the speed of aligned ones. A shared tile has room for the aligned vectors that
// cover each run. Columns are then read where they fall, and `realign` slides a line's chunks into place.
#pragma once
#include "thread_copy.cuh"

namespace gpuscan {

// A thread's share of the aligned vectors that cover a shared tile's runs; it is used like a ThreadCopy.
// One may begin in front of the tensor, which is safe because allocations begin on a vector.
template <class Spec, class O> struct CoveringCopy : GlobalTile<Spec, O> {
  using Base = GlobalTile<Spec, O>;
  using Base::corner, Base::data, Base::distance, Base::positions, Base::strides, Base::tile;
  using S = SharedTile<Spec, O>;
  using Shape = typename Spec::Shape;
  using T = typename O::Type;
  using Unit = Vector<unsigned, 4>;
  static constexpr int kRuns = S::kElements / S::kRun, kPerRun = S::kRun / S::kVector + 1;
  // Neighbouring lanes take a run's vectors, the spare one included, and so share their requests to L2.
  // A long run takes several moves. A thread keeps its place among the lanes, which spares it most arithmetic.
  static constexpr int kMovesPerRun = covering(kPerRun, 32), kLanes = covering(kPerRun, kMovesPerRun);
  static constexpr int kRunsPerMove = Shape::kThreads / kLanes, kMoves = covering(kRuns, kRunsPerMove) * kMovesPerRun;

  const unsigned own_run = threadIdx.x / kLanes, own_vector = threadIdx.x % kLanes;

  GPUSCAN_INLINE unsigned run(int move) const { return own_run + move / kMovesPerRun * kRunsPerMove; }
  GPUSCAN_INLINE unsigned vector(int move) const { return own_vector + move % kMovesPerRun * kLanes; }
  GPUSCAN_INLINE bool is_in_tile(int move) const { return (own_run < kRunsPerMove) & (run(move) < kRuns) & (vector(move) < kPerRun); }

  // If the runs follow one another along one side of the tile, a move is a constant step along it.
  static constexpr Coord kSecondRun = S::coord(S::kRun), kLastRun = S::coord((kRuns - 1) * S::kRun);
  static constexpr bool kAreEvenlySpaced = (kLastRun.row > 0) + (kLastRun.position > 0) + (kLastRun.column > 0) <= 1;

  static GPUSCAN_INLINE Coord start_of_run(int run) {
    if (!kAreEvenlySpaced) return S::coord(run * S::kRun);
    return {run * kSecondRun.row, run * kSecondRun.position, run * kSecondRun.column};
  }

  // Where the vector would begin if its run were aligned.
  GPUSCAN_INLINE const T* misaligned(int move) const {
    const int first = kAreEvenlySpaced ? own_run : run(move);
    const T* const own = opaque(data() + corner + distance(start_of_run(first)) + own_vector * S::kVector);
    return own + distance(start_of_run(run(move) - first)) + (vector(move) - own_vector) * S::kVector;
  }

  static GPUSCAN_INLINE Unit* moved_down(const T* address) { return reinterpret_cast<Unit*>(size_t(address) / 16 * 16); }
  GPUSCAN_INLINE Unit* in_global(int move) const { return moved_down(misaligned(move)); }
  GPUSCAN_INLINE Unit* in_shared(int move) const { return reinterpret_cast<Unit*>(staged<Spec, O>(start_of_run(run(move)))) + vector(move); }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const Coord coord = start_of_run(run(move));
    const int first_position = Spec::kReverse ? Shape::kPositions - positions : 0;
    // In bytes from the start of the run: where the vector begins, and the part that the tensor has.
    const int from = 16 * vector(move) - size_t(misaligned(move)) % 16;
    const int begin = S::kRunsAreChunks ? (first_position - coord.position) * S::kWidth * S::kSize : 0;
    const int end = begin + (S::kRunsAreChunks ? positions * S::kWidth : S::kAlongRows ? tile.rows : tile.columns) * S::kSize;
    const bool overlaps = (from < min(end, S::kRun * S::kSize)) & (!Spec::kReverse || from + 16 > begin);
    const bool has_line = (Shape::kRows == 1 || coord.row < tile.rows) & (S::kAlongColumns || coord.column < tile.columns);
    const bool has_position = S::kRunsAreChunks ? positions > 0 : unsigned(coord.position - first_position) < positions;
    return is_in_tile(move) & has_line & has_position & overlaps;
  }

  // An allocation need not end on a vector, so the one that the tensor's end cuts must not be read whole.
  GPUSCAN_INLINE const T* end_of_tensor() const { return data() + strides().extent; }

  GPUSCAN_INLINE bool reaches_cut_vector() const {
    const Coord last = {tile.rows - 1, (Spec::kReverse ? Shape::kPositions : positions) - 1, tile.columns - 1};
    return moved_down(data() + corner + distance(last)) == moved_down(end_of_tensor());
  }

  // `cp.async` could be told to read only a part, but memory checkers take that for the whole vector.
  GPUSCAN_INLINE void load_with_cut_vector() const {
#pragma unroll 1
    for (int move = 0; move < kMoves; ++move) {
      const bool is_wanted = is_inside(move), is_cut = in_global(move) == moved_down(end_of_tensor());
      copy_async(in_shared(move), in_global(move), is_wanted & !is_cut);
#pragma unroll 1
      for (int i = 0; is_wanted && is_cut && i < int(size_t(end_of_tensor()) % 16 / S::kSize); ++i)
        reinterpret_cast<T*>(in_shared(move))[i] = reinterpret_cast<const T*>(in_global(move))[i];
    }
  }
};

}  // namespace gpuscan
