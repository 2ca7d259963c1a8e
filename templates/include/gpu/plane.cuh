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
  static constexpr bool kPacked = kAcross && Shape::kPacked > 0;
  static constexpr int kColumns = kPacked ? Shape::kPacked : O::kLayout == Layout::shared ? 1 : Shape::kColumns;
  static constexpr int kElements = Shape::kRows * Shape::kPositions * kColumns;
  static constexpr int kIn16Bytes = 16 % kSize == 0 ? 16 / kSize : 1;
  static constexpr int kVector = min(kIn16Bytes, kAcross && !kPacked ? kColumns : kChunk);

  // Padding after each run of chunks spreads a warp's chunks over the banks.
  static constexpr int kWidth = kAcross ? kColumns : 1, kRun = kChunk * kWidth;
  static constexpr int kLanes = kAcross ? Shape::kColumns : 1;
  static constexpr bool kPadded = kChunk >= (kSize < 16 ? 8 : 4) && kRun * kSize >= 64 && kLanes * kSize < 128;
  static constexpr int kPitch = kRun + (kPadded ? max(kLanes, kIn16Bytes) : 0);
  static constexpr int kBytes = kStaged ? (kElements / kRun * kPitch * kSize + 15) / 16 * 16 : 0;

  static GPUSCAN_CONSTEXPR int index(Spot spot) {
    const unsigned position = spot.position;
    const int chunk = spot.row * Shape::kChunksPerLine + position / kChunk;
    if (kAcross) return chunk * kPitch + position % kChunk * kColumns + spot.column;
    return (chunk * kColumns + (kColumns > 1 ? spot.column : 0)) * kPitch + position % kChunk;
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

}  // namespace gpuscan
