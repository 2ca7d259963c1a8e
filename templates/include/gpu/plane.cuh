// A plane is one operand's part of a tile, in shared memory. Threads move it in the order of
// global memory and compute on it in the order of the scan, so every layout is coalesced.
#pragma once
#include "hardware.cuh"
#include "tile.cuh"

namespace gpuscan {

template <class Call, class O> struct Plane {
  using T = typename O::Type;
  using Shape = typename Call::Shape;
  static constexpr int kSize = sizeof(T), kChunk = Shape::kChunk;
  static constexpr bool kStaged = O::kLayout != Layout::per_line;
  static constexpr bool kAcross = O::kLayout == Layout::across;
  static constexpr int kColumns = O::kLayout == Layout::shared ? 1 : Shape::kColumns;
  static constexpr int kElements = Shape::kRows * Shape::kPositions * kColumns;
  static constexpr int kVector = min(16 / kSize, kAcross ? kColumns : kChunk);

  // Padding after each run of chunks spreads a warp's chunks over the banks.
  static constexpr int kWidth = kAcross ? kColumns : 1, kRun = kChunk * kWidth;
  static constexpr bool kPadded = kChunk >= 8 && kRun * kSize >= 64 && kWidth * kSize < 128;
  static constexpr int kPitch = kRun + (kPadded ? max(kWidth, 16 / kSize) : 0);
  static constexpr int kBytes = kStaged ? (kElements / kRun * kPitch * kSize + 15) / 16 * 16 : 0;

  static GPUSCAN_CONSTEXPR int index(Spot spot) {
    const unsigned slot = spot.slot;
    const int chunk = spot.row * Shape::kChunksPerLine + slot / kChunk;
    if (kAcross) return chunk * kPitch + slot % kChunk * kColumns + spot.column;
    return (chunk * kColumns + (kColumns > 1 ? spot.column : 0)) * kPitch + slot % kChunk;
  }

  // The n-th element in the order of global memory.
  static GPUSCAN_CONSTEXPR Spot spot(unsigned n) {
    constexpr int kPositions = Shape::kPositions;
    const int row = n / (kPositions * kColumns);
    if (kAcross) return {row, int(n / kColumns % kPositions), int(n % kColumns)};
    return {row, int(n % kPositions), int(n / kPositions % kColumns)};
  }
};

template <class Call, class... Os> GPUSCAN_CONSTEXPR int bytes_before(int index, List<Os...>) {
  return ((Os::kIndex < index && Os::kHome == Os::kIndex ? Plane<Call, Os>::kBytes : 0) + ...);
}

template <class Call>
constexpr int kPlaneBytes = bytes_before<Call>(Call::Operands::kSize, typename Call::Operands{});

template <class Call, class O> GPUSCAN_INLINE typename O::Type* staged(Spot spot) {
  constexpr int kAt = bytes_before<Call>(O::kHome, typename Call::Operands{});
  return reinterpret_cast<typename O::Type*>(gpuscan_shared + kAt) + Plane<Call, O>::index(spot);
}

// One thread's share of a plane, kWidth elements a move. A spot is the thread's own plus that of
// the move, which is a constant, so a move costs little arithmetic.
template <class Call, class O, int kWidth> struct Walk {
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;
  using Piece = Vector<typename O::Type, kWidth>;
  static constexpr int kMoves = max(P::kElements / kWidth / Shape::kThreads, 1);

  const Tile<Call>& tile;
  const Spot own = P::spot(threadIdx.x * kWidth);
  int positions, first_slot;  // the slots that lie inside the line
  Index origin, base;         // the position of slot 0; the offset of the thread's own spot

  GPUSCAN_INLINE Walk(const Tile<Call>& tile, Index length) : tile(tile) {
    positions = tile.positions_of(length);
    first_slot = Call::kReverse ? Shape::kPositions - positions : 0;
    origin = Call::kReverse ? length - tile.start() - Shape::kPositions : tile.start();
    base = tile.view().template line_offset<O>(tile.line(own.row, own.column));
    if (!O::kFolded) base += tile.view().template position_offset<O>(origin + own.slot);
  }

  // The same in every thread of the block.
  GPUSCAN_INLINE bool is_aligned() const {
    const size_t address = reinterpret_cast<size_t>(tile.args.tensors.template pointer<O>());
    const unsigned extents = P::kAcross ? tile.columns : positions | unsigned(origin);
    const unsigned grain = tile.view().strides[O::kIndex].grain;
    return (address | (extents | grain) * P::kSize) % sizeof(Piece) == 0;
  }

  static GPUSCAN_CONSTEXPR Spot stride(int move) { return P::spot(move * Shape::kThreads * kWidth); }

  GPUSCAN_INLINE Spot spot(int move) const {
    const Spot by = stride(move);
    return {own.row + by.row, own.slot + by.slot, own.column + by.column};
  }

  GPUSCAN_INLINE bool is_inside(int move) const {
    const Spot by = stride(move);
    return (by.row < tile.rows - own.row) & (by.column < tile.columns - own.column) &
           (Call::kReverse ? by.slot >= first_slot - own.slot : by.slot < positions - own.slot);
  }

  GPUSCAN_INLINE Index offset(int move) const {
    const Spot by = stride(move);
    const auto& strides = tile.view().strides[O::kIndex];
    const Index position = O::kFolded ? origin + own.slot + by.slot : by.slot;
    return base + by.row * strides.row +
           (P::kAcross && kWidth > 1 ? by.column : by.column * strides.column) +
           (!P::kAcross && kWidth > 1 && !O::kFolded
                ? position
                : tile.view().template position_offset<O>(position));
  }

  GPUSCAN_INLINE Piece* in_global(int move) const {
    return reinterpret_cast<Piece*>(tile.args.tensors.template pointer<O>() + offset(move));
  }

  GPUSCAN_INLINE Piece* in_shared(int move) const {
    return reinterpret_cast<Piece*>(staged<Call, O>(own) + P::index(stride(move)));
  }
};

}  // namespace gpuscan
