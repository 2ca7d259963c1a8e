// One thread's share of moving a plane, kWidth elements a move. A spot is the thread's own plus
// that of the move, which is a constant. Integer arithmetic is what limits misaligned tiles, so
// as much of each address as possible is left to the compiler.
#pragma once
#include "plane.cuh"

namespace gpuscan {

// Where a tile's part of one operand lies.
template <class Call, class O> struct Window {
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;

  const Tile<Call>& tile;
  const int positions;  // of the tile's, those that the line has
  const Index origin;
  const Index corner;   // the offset of the tile's first spot; if folded or flat, of its first line

  GPUSCAN_INLINE Window(const Tile<Call>& tile, Index length)
      : tile(tile),
        positions(tile.positions_of(length)),
        origin(tile.origin(length)),
        corner(tile.view().template line_offset<O>(tile.first) +
               (O::kFolded || P::kFlat ? 0 : origin * position_stride())) {}

  GPUSCAN_INLINE const auto& strides() const { return tile.view().strides[O::kIndex]; }
  GPUSCAN_INLINE auto* data() const { return tile.args.tensors.template pointer<O>(); }

  GPUSCAN_INLINE typename Call::Stride position_stride() const {
    return P::kPacked ? P::kColumns : O::kDense && P::kAlong ? 1 : strides().position[0];
  }

  // From the corner; a folded operand's positions are apart from it.
  GPUSCAN_INLINE Index distance(Spot by) const {
    using Stride = typename Call::Stride;
    const Stride row_stride = O::kDense && P::kDown ? 1 : strides().row;
    const Stride column_stride = O::kDense && P::kAcross ? 1 : strides().column[0];
    return Index(by.row) * row_stride + Index(by.column) * column_stride +
           (O::kFolded ? 0 : Index(by.position) * position_stride());
  }

  GPUSCAN_INLINE Index folded_offset(int position) const {
    return O::kFolded ? tile.view().template position_offset<O>(origin + position) : 0;
  }

  // The bytes by which an unfolded operand's element lies past the start of a vector.
  GPUSCAN_INLINE unsigned skew(Spot spot) const {
    return (unsigned(size_t(data())) + unsigned(corner + distance(spot)) * P::kSize) % 16 / P::kSize * P::kSize;
  }

  GPUSCAN_INLINE typename O::Type* in_plane(Spot spot) const {
    if (P::kFlat)
      return staged<Call, O>({}) + (spot.row * positions + int(origin) + spot.position) * tile.columns + spot.column;
    return staged<Call, O>(spot) + (P::kKeepsSkew ? skew(P::start_of_run(spot)) / P::kSize : 0);
  }

  // Whether it can move by vectors.
  GPUSCAN_INLINE bool is_aligned() const {
    const unsigned address = reinterpret_cast<size_t>(data()), ends = positions | unsigned(origin);
    const unsigned run = P::kDown ? tile.rows : P::kAcross ? tile.columns : ends;
    const unsigned extents = P::kFlat     ? positions * tile.rows * tile.columns | unsigned(corner)
                             : P::kPacked ? ends * P::kColumns | unsigned(corner)
                                          : run | unsigned(strides().alignment);
    return O::kDense && P::kVector > 1 && (address | extents * P::kSize) % (P::kVector * P::kSize) == 0;
  }
};

template <class Call, class O, int kWidth, int kThreads = Call::Shape::kThreads,
          bool kIsOneRun = Plane<Call, O>::kPacked || Plane<Call, O>::kFlat>
struct Walk : Window<Call, O> {
  using Base = Window<Call, O>;
  using Base::corner, Base::data, Base::distance, Base::folded_offset, Base::positions, Base::tile;
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;
  using Piece = Vector<typename O::Type, kWidth>;
  static constexpr int kMoves = max(P::kElements / kWidth / kThreads, 1);

  const Spot own = P::spot(threadIdx.x % kThreads * kWidth);
  const int own_index = opaque(P::index(own));

  static GPUSCAN_CONSTEXPR Spot step(int move) { return P::spot(move * kThreads * kWidth); }

  GPUSCAN_INLINE Spot spot(int move) const {
    const Spot by = step(move);
    return {own.row + by.row, own.position + by.position, own.column + by.column};
  }

  GPUSCAN_INLINE bool is_in_plane(int) const {
    return P::kElements >= kWidth * kThreads || threadIdx.x % kThreads * kWidth < P::kElements;
  }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const Spot by = step(move);
    return is_in_plane(move) & (by.row < tile.rows - own.row) & (by.column < tile.columns - own.column) &
           (Call::kReverse ? by.position >= Shape::kPositions - positions - own.position
                           : by.position < positions - own.position);
  }

  GPUSCAN_INLINE Index rest_of_offset(int move) const {
    return distance(step(move)) + folded_offset(spot(move).position);
  }

  GPUSCAN_INLINE Index offset(int move) const { return corner + distance(own) + rest_of_offset(move); }

  GPUSCAN_INLINE Piece* in_global(int move) const {
    return reinterpret_cast<Piece*>(opaque(data() + corner + distance(own)) + rest_of_offset(move));
  }

  GPUSCAN_INLINE Piece* in_shared(int move) const {
    return reinterpret_cast<Piece*>(staged<Call, O>({}) + own_index + P::index(step(move)));
  }
};

// A packed or flat plane is all of a piece in memory, so it moves by vectors whatever its sides.
template <class Call, class O, int kWidth, int kThreads>
struct Walk<Call, O, kWidth, kThreads, true> : Window<Call, O> {
  using P = Plane<Call, O>;
  using Piece = Vector<typename O::Type, kWidth>;
  static constexpr int kMoves = (P::kElements + kWidth * kThreads - 1) / (kWidth * kThreads);

  GPUSCAN_INLINE unsigned element(int move) const { return (move * kThreads + threadIdx.x % kThreads) * kWidth; }
  GPUSCAN_INLINE bool is_in_plane(int move) const { return element(move) < P::kElements; }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const unsigned count = this->positions * (P::kFlat ? this->tile.rows * this->tile.columns : P::kColumns);
    return element(move) - (Call::kReverse && P::kPacked ? P::kElements - count : 0) < count;
  }

  GPUSCAN_INLINE Piece* in_global(int move) const {
    return reinterpret_cast<Piece*>(opaque(this->data() + this->corner + element(0)) + move * kThreads * kWidth);
  }

  GPUSCAN_INLINE Piece* in_shared(int move) const {
    const unsigned n = element(move);
    return reinterpret_cast<Piece*>(staged<Call, O>({}) + n + n / P::kUnpadded * (P::kPitch - P::kUnpadded));
  }
};

}  // namespace gpuscan
