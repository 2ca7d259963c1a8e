// One operand's elements for a tile, in shared memory. Threads copy them in the order of global memory
// and compute on them in the order of the scan, so every layout is coalesced.
//
// Three structs derive the layout, each from the one before: the order of the elements, the room that
// unaligned runs need, and the padding against bank conflicts.
#pragma once
#include "tile.cuh"

namespace gpuscan {

template <class Spec, class O> struct SharedOrder {
  using T = typename O::Type;
  using Shape = typename Spec::Shape;
  static constexpr int kSize = sizeof(T), kChunk = Shape::kChunk;
  static constexpr int kPer16Bytes = 16 % kSize == 0 ? 16 / kSize : 1;

  // Which side of the tile is contiguous. Exactly one of these holds for a staged operand.
  static constexpr bool kAlongColumns = O::kLayout == Layout::along_columns;
  static constexpr bool kAlongRows = O::kLayout == Layout::along_rows;
  static constexpr bool kFlat = O::kLayout == Layout::flat;
  static constexpr bool kAlongPositions = O::kStaged && !kAlongColumns && !kAlongRows && !kFlat;
  // Packed: it holds only the tensor's real columns, so positions follow one another with no gap.
  static constexpr bool kPacked = kAlongColumns && Shape::kPacked > 0;

  static constexpr int kColumns = kPacked ? Shape::kPacked : O::kLayout == Layout::broadcast ? 1 : Shape::kColumns;
  static constexpr int kElements = Shape::kRows * Shape::kPositions * kColumns;
  // A run is this many elements that are contiguous both here and in global memory.
  static constexpr int kRun = kFlat           ? kElements
                              : kAlongRows    ? Shape::kRows
                              : kPacked       ? kChunk * kColumns
                              : kAlongColumns ? kColumns
                                              : kChunk;
  static constexpr bool kRunsAreChunks = kAlongPositions || kPacked;
  static constexpr int kVector = min(kPer16Bytes, kRun & -kRun);  // elements in one aligned copy
};

template <class Spec, class O, class Order = SharedOrder<Spec, O>> struct SharedSlack : Order {
  // Each run has a spare vector, so the aligned vectors that cover it fit, wherever it starts.
  static constexpr bool kHasSlack = O::kUnaligned && Order::kVector == Order::kPer16Bytes;
  // Such runs are read where they fall. Runs along positions are read by vectors, so they are realigned.
  static constexpr bool kStaysUnaligned = kHasSlack && !Order::kAlongPositions;
  // In elements, from one position of a chunk to the next.
  static constexpr int kWidth = (Order::kAlongRows ? Spec::Shape::kRows : Order::kAlongColumns ? Order::kColumns : 1) +
                                (kHasSlack && !Order::kRunsAreChunks) * Order::kPer16Bytes;
};

template <class Spec, class O> struct SharedTile : SharedSlack<Spec, O> {
  using Base = SharedSlack<Spec, O>;
  using Shape = typename Spec::Shape;
  using Base::kAlongColumns, Base::kAlongRows, Base::kFlat, Base::kHasSlack, Base::kRunsAreChunks;
  using Base::kChunk, Base::kColumns, Base::kElements, Base::kPer16Bytes, Base::kSize, Base::kVector, Base::kWidth;

  // Padding after each chunk, or set of chunks side by side, spreads a warp's chunks over the banks.
  static constexpr int kUnpadded = kChunk * kWidth, kLanes = kAlongColumns ? Shape::kColumns : 1;
  static constexpr bool kPadded =
      (!kFlat && kChunk >= (kSize < 16 ? 8 : 4) && kUnpadded * kSize >= 64 && kLanes * kSize < 128) ||
      (kAlongRows && kUnpadded >= 4 * kPer16Bytes) || (kHasSlack && kRunsAreChunks);
  static constexpr int kPitch = kUnpadded + (kPadded ? max(kLanes, kPer16Bytes) : 0);
  // So does padding after each row, where a warp copies a little of many rows.
  static constexpr int kRow = kElements / Shape::kRows / (kChunk * (kAlongColumns ? kColumns : 1)) * kPitch;
  static constexpr int kRowPitch = kRow + (O::kSwapped && kRow >= 16 * kVector ? kVector : 0);
  static constexpr int kBytes =
      O::kStaged ? ((kAlongRows ? kRow : Shape::kRows * kRowPitch) * kSize + 15) / 16 * 16 : 0;

  static GPUSCAN_CONSTEXPR int index(Coord coord) {
    const unsigned position = coord.position, column = kColumns > 1 ? coord.column : 0;
    const int run = kAlongColumns ? position / kChunk : position / kChunk * kColumns + column;
    return coord.row * (kAlongRows ? 1 : kRowPitch) + run * kPitch + position % kChunk * kWidth +
           (kAlongColumns ? column : 0);
  }

  static GPUSCAN_CONSTEXPR Coord start_of_run(Coord in) {
    return {kAlongRows ? 0 : in.row, kRunsAreChunks ? in.position & -kChunk : in.position,
            kAlongColumns ? 0 : in.column};
  }

  // The n-th element in the order of global memory.
  static GPUSCAN_CONSTEXPR Coord coord(unsigned n) {
    enum { row, position, column };
    constexpr int kFirst = kAlongRows      ? row
                           : kAlongColumns ? column
                                           : position,
                  kUsual = kFirst == position ? column : position;
    constexpr int kSecond = O::kSwapped ? 3 - kFirst - kUsual : kUsual, kThird = 3 - kFirst - kSecond;
    constexpr unsigned kSides[] = {Shape::kRows, Shape::kPositions, kColumns};
    int at[3] = {};
    at[kFirst] = n % kSides[kFirst];
    at[kSecond] = n / kSides[kFirst] % kSides[kSecond];
    at[kThird] = n / (kSides[kFirst] * kSides[kSecond]);
    return {at[row], at[position], at[column]};
  }
};

template <class Spec, class... Os> GPUSCAN_CONSTEXPR int bytes_before(int index, List<Os...>) {
  return ((Os::kIndex < index && Os::kSharedOwner == Os::kIndex ? SharedTile<Spec, Os>::kBytes : 0) + ...);
}

template <class Spec>
constexpr int kSharedTileBytes = bytes_before<Spec>(Spec::Operands::kSize, typename Spec::Operands{});

template <class Spec, class O> GPUSCAN_INLINE typename O::Type* staged(Coord coord) {
  constexpr int kAt = bytes_before<Spec>(O::kSharedOwner, typename Spec::Operands{});
  return reinterpret_cast<typename O::Type*>(gpuscan_shared + kAt) + SharedTile<Spec, O>::index(coord);
}

}  // namespace gpuscan
