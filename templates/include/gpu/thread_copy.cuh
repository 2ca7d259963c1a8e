// The addresses at which one thread copies its share of a tile between global and shared memory.
// Integer arithmetic is what limits misaligned tiles, so each address is the thread's own offset, which
// is computed once, plus that of the move, which is known at compile time.
#pragma once
#include "shared_tile.cuh"

namespace gpuscan {

// Where one operand's elements for a tile lie in global memory.
template <class Spec, class O> struct GlobalTile {
  using S = SharedTile<Spec, O>;
  using Shape = typename Spec::Shape;

  const Tile<Spec>& tile;
  const int positions;  // of the tile's, those that the line has
  const Index origin;   // the tile's first position, in memory order
  const Index corner;   // the offset of its first element; if multi-stride or flat, of its first line

  GPUSCAN_INLINE GlobalTile(const Tile<Spec>& tile, Index length)
      : tile(tile),
        positions(tile.positions_of(length)),
        origin(tile.origin(length)),
        corner(tile.view().template line_offset<O>(tile.first) +
               (O::kMultiStride || S::kFlat ? 0 : origin * position_stride())) {}

  GPUSCAN_INLINE const auto& strides() const { return tile.view().strides[O::kIndex]; }
  GPUSCAN_INLINE auto* data() const { return tile.args.tensors.template pointer<O>(); }

  GPUSCAN_INLINE typename Spec::Stride position_stride() const {
    return S::kPacked ? S::kColumns : O::kDense && S::kAlongPositions ? 1 : strides().position[0];
  }

  // In elements from the corner. For a multi-stride operand, add `multi_stride_offset`.
  GPUSCAN_INLINE Index distance(Coord by) const {
    using Stride = typename Spec::Stride;
    const Stride row_stride = O::kDense && S::kAlongRows ? 1 : strides().row;
    const Stride column_stride = O::kDense && S::kAlongColumns ? 1 : strides().column[0];
    return Index(by.row) * row_stride + Index(by.column) * column_stride +
           (O::kMultiStride ? 0 : Index(by.position) * position_stride());
  }

  GPUSCAN_INLINE Index multi_stride_offset(int position) const {
    return O::kMultiStride ? tile.view().template position_offset<O>(origin + position) : 0;
  }

  // The bytes by which a single-stride operand's element lies past the start of a vector.
  GPUSCAN_INLINE unsigned misalignment(Coord coord) const {
    return (unsigned(size_t(data())) + unsigned(corner + distance(coord)) * S::kSize) % 16 / S::kSize * S::kSize;
  }

  GPUSCAN_INLINE typename O::Type* in_shared_tile(Coord coord) const {
    if (S::kFlat)
      return staged<Spec, O>({}) + (coord.row * positions + int(origin) + coord.position) * tile.columns + coord.column;
    return staged<Spec, O>(coord) + (S::kStaysUnaligned ? misalignment(S::start_of_run(coord)) / S::kSize : 0);
  }

  // Whether it can move by vectors.
  GPUSCAN_INLINE bool is_aligned() const {
    const unsigned address = reinterpret_cast<size_t>(data()), ends = positions | unsigned(origin);
    const unsigned run = S::kAlongRows ? tile.rows : S::kAlongColumns ? tile.columns : ends;
    const unsigned extents = S::kFlat     ? positions * tile.rows * tile.columns | unsigned(corner)
                             : S::kPacked ? ends * S::kColumns | unsigned(corner)
                                          : run | unsigned(strides().alignment);
    return O::kDense && S::kVector > 1 && (address | extents * S::kSize) % (S::kVector * S::kSize) == 0;
  }
};

// A thread makes kMoves moves of kWidth elements each.
template <class Spec, class O, int kWidth, int kThreads = Spec::Shape::kThreads,
          bool kIsOneRun = SharedTile<Spec, O>::kPacked || SharedTile<Spec, O>::kFlat>
struct ThreadCopy : GlobalTile<Spec, O> {
  using Base = GlobalTile<Spec, O>;
  using Base::corner, Base::data, Base::distance, Base::multi_stride_offset, Base::positions, Base::tile;
  using S = SharedTile<Spec, O>;
  using Shape = typename Spec::Shape;
  using Unit = Vector<typename O::Type, kWidth>;
  static constexpr int kMoves = max(S::kElements / kWidth / kThreads, 1);

  const Coord own = S::coord(threadIdx.x % kThreads * kWidth);
  const int own_index = opaque(S::index(own));

  static GPUSCAN_CONSTEXPR Coord step(int move) { return S::coord(move * kThreads * kWidth); }

  GPUSCAN_INLINE Coord coord(int move) const {
    const Coord by = step(move);
    return {own.row + by.row, own.position + by.position, own.column + by.column};
  }

  GPUSCAN_INLINE bool is_in_tile(int) const {
    return S::kElements >= kWidth * kThreads || threadIdx.x % kThreads * kWidth < S::kElements;
  }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const Coord by = step(move);
    return is_in_tile(move) & (by.row < tile.rows - own.row) & (by.column < tile.columns - own.column) &
           (Spec::kReverse ? by.position >= Shape::kPositions - positions - own.position
                           : by.position < positions - own.position);
  }

  GPUSCAN_INLINE Index rest_of_offset(int move) const {
    return distance(step(move)) + multi_stride_offset(coord(move).position);
  }

  GPUSCAN_INLINE Index offset(int move) const { return corner + distance(own) + rest_of_offset(move); }

  GPUSCAN_INLINE Unit* in_global(int move) const {
    return reinterpret_cast<Unit*>(opaque(data() + corner + distance(own)) + rest_of_offset(move));
  }

  GPUSCAN_INLINE Unit* in_shared(int move) const {
    return reinterpret_cast<Unit*>(staged<Spec, O>({}) + own_index + S::index(step(move)));
  }
};

// A packed or flat shared tile is contiguous in global memory, so it moves by vectors whatever its sides.
template <class Spec, class O, int kWidth, int kThreads>
struct ThreadCopy<Spec, O, kWidth, kThreads, true> : GlobalTile<Spec, O> {
  using S = SharedTile<Spec, O>;
  using Unit = Vector<typename O::Type, kWidth>;
  static constexpr int kMoves = (S::kElements + kWidth * kThreads - 1) / (kWidth * kThreads);

  GPUSCAN_INLINE unsigned element(int move) const { return (move * kThreads + threadIdx.x % kThreads) * kWidth; }
  GPUSCAN_INLINE bool is_in_tile(int move) const { return element(move) < S::kElements; }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const unsigned count = this->positions * (S::kFlat ? this->tile.rows * this->tile.columns : S::kColumns);
    return element(move) - (Spec::kReverse && S::kPacked ? S::kElements - count : 0) < count;
  }

  GPUSCAN_INLINE Unit* in_global(int move) const {
    return reinterpret_cast<Unit*>(opaque(this->data() + this->corner + element(0)) + move * kThreads * kWidth);
  }

  GPUSCAN_INLINE Unit* in_shared(int move) const {
    const unsigned n = element(move);
    return reinterpret_cast<Unit*>(staged<Spec, O>({}) + n + n / S::kUnpadded * (S::kPitch - S::kUnpadded));
  }
};

}  // namespace gpuscan
