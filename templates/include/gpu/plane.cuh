// A plane is one operand's part of a tile, in shared memory. Threads move it in the order of
// global memory and compute on it in the order of the scan, so every layout is coalesced.
#pragma once
#include "tile.cuh"

namespace gpuscan {

template <class Call, class O> struct Plane {
  using T = typename O::Type;
  using Shape = typename Call::Shape;
  static constexpr int kSize = sizeof(T), kChunk = Shape::kChunk;
  static constexpr bool kAcross = O::kLayout == Layout::across, kDown = O::kLayout == Layout::down;
  static constexpr bool kFlat = O::kLayout == Layout::flat, kAlong = O::kStaged && !kAcross && !kDown && !kFlat;
  static constexpr bool kPacked = kAcross && Shape::kPacked > 0;
  static constexpr int kColumns = kPacked ? Shape::kPacked : O::kLayout == Layout::shared ? 1 : Shape::kColumns;
  static constexpr int kElements = Shape::kRows * Shape::kPositions * kColumns;
  static constexpr int kIn16Bytes = 16 % kSize == 0 ? 16 / kSize : 1;
  // A run is so many elements that are neighbours both here and in global memory.
  static constexpr int kRun = kFlat     ? kElements
                              : kDown   ? Shape::kRows
                              : kPacked ? kChunk * kColumns
                              : kAcross ? kColumns
                                        : kChunk;
  static constexpr int kVector = min(kIn16Bytes, kRun & -kRun);
  // There is room for the aligned vectors that cover each run, wherever in a vector it starts.
  static constexpr bool kHasSlack = O::kSkewed && kVector == kIn16Bytes;
  // Such runs are then read where they fall, unless they are chunks, which are read by vectors.
  static constexpr bool kKeepsSkew = kHasSlack && !kAlong;
  static constexpr bool kRunsAreChunks = kAlong || kPacked;

  // From one position of a chunk to the next.
  static constexpr int kAbreast = kDown ? Shape::kRows : kAcross ? kColumns : 1;
  static constexpr int kWidth = kAbreast + (kHasSlack && !kRunsAreChunks) * kIn16Bytes;
  // Padding after each chunk, or set of them side by side, spreads a warp's chunks over the banks.
  static constexpr int kUnpadded = kChunk * kWidth, kLanes = kAcross ? Shape::kColumns : 1;
  static constexpr bool kPadded =
      (!kFlat && kChunk >= (kSize < 16 ? 8 : 4) && kUnpadded * kSize >= 64 && kLanes * kSize < 128) ||
      (kDown && kUnpadded >= 4 * kIn16Bytes) || (kHasSlack && kRunsAreChunks);
  static constexpr int kPitch = kUnpadded + (kPadded ? max(kLanes, kIn16Bytes) : 0);
  // So does padding after each row, where a warp moves a little of many rows.
  static constexpr int kRow = kElements / Shape::kRows / (kChunk * (kAcross ? kColumns : 1)) * kPitch;
  static constexpr int kRowPitch = kRow + (O::kSwapped && kRow >= 16 * kVector ? kVector : 0);
  static constexpr int kBytes = O::kStaged ? ((kDown ? kRow : Shape::kRows * kRowPitch) * kSize + 15) / 16 * 16 : 0;

  static GPUSCAN_CONSTEXPR int index(Spot spot) {
    const unsigned position = spot.position, column = kColumns > 1 ? spot.column : 0;
    const int run = kAcross ? position / kChunk : position / kChunk * kColumns + column;
    return spot.row * (kDown ? 1 : kRowPitch) + run * kPitch + position % kChunk * kWidth + (kAcross ? column : 0);
  }

  static GPUSCAN_CONSTEXPR Spot start_of_run(Spot in) {
    return {kDown ? 0 : in.row, kRunsAreChunks ? in.position & -kChunk : in.position, kAcross ? 0 : in.column};
  }

  // The n-th element in the order of global memory.
  static GPUSCAN_CONSTEXPR Spot spot(unsigned n) {
    enum { row, position, column };
    constexpr int kFirst = kDown ? row : kAcross ? column : position, kUsual = kFirst == position ? column : position;
    constexpr int kSecond = O::kSwapped ? 3 - kFirst - kUsual : kUsual, kThird = 3 - kFirst - kSecond;
    constexpr unsigned kSides[] = {Shape::kRows, Shape::kPositions, kColumns};
    int at[3] = {};
    at[kFirst] = n % kSides[kFirst];
    at[kSecond] = n / kSides[kFirst] % kSides[kSecond];
    at[kThird] = n / (kSides[kFirst] * kSides[kSecond]);
    return {at[row], at[position], at[column]};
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

}  // namespace gpuscan
