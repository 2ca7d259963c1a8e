// Misaligned rows at the speed of aligned ones. The aligned vectors that cover a chunk fit in the
// chunk and its padding; once they have arrived, a thread slides the chunk into place.
#pragma once
#include "walk.cuh"

namespace gpuscan {

// Wider elements can be copied asynchronously one by one, which is quick enough beside a store.
template <class Call, class O, class P = Plane<Call, O>>
constexpr bool kRealigns = O::kDense && !O::kFolded && !P::kAcross && P::kColumns == 1 &&
                           P::kPadded && P::kVector > 1 && (P::kSize < 4 || !Call::kScans);

using Bytes16 = Vector<unsigned, 4>;

// The 16 bytes that begin `bytes` into low and run on into high.
GPUSCAN_INLINE Bytes16 slide(Bytes16 low, Bytes16 high, unsigned bytes) {
  unsigned words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = low.at[i], words[i + 4] = high.at[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) low.at[i] = (Word(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8;
  return low;
}

// Declines, and returns false, at the two ends of a tensor, where a vector could reach outside it.
template <class Call, class O> GPUSCAN_INLINE bool fetch_and_realign(const Window<Call, O>& window) {
  using P = Plane<Call, O>;
  using Shape = typename Call::Shape;
  constexpr unsigned kPerChunk = P::kPitch / P::kVector, kChunks = P::kElements / P::kChunk;
  const int rows = window.tile.rows, begin = Call::kReverse ? Shape::kPositions - window.positions : 0;
  const Index row_stride = typename Call::Stride(window.strides().row);
  const Index end = window.corner + (rows - 1) * row_stride + begin + window.positions;
  if (window.corner + begin < 2 * P::kVector || end + 2 * P::kVector > window.strides().extent) return false;

  auto* vectors = reinterpret_cast<Bytes16*>(staged<Call, O>({}));
  auto address = [&](int row, int position) { return size_t(window.data() + window.corner + row * row_stride + position); };
#pragma unroll
  for (unsigned first = 0; first < kChunks * kPerChunk; first += Shape::kThreads) {
    const unsigned n = first + threadIdx.x, chunk = n / kPerChunk;
    const int row = Shape::kRows > 1 ? chunk / Shape::kChunksPerLine : 0;
    const int position = chunk % Shape::kChunksPerLine * P::kChunk + n % kPerChunk * P::kVector;
    const bool wanted = row < rows && position + P::kVector > begin && position - P::kVector < begin + window.positions;
    copy_async(vectors + n, reinterpret_cast<const Bytes16*>(address(row, position) & ~size_t(15)), wanted);
  }
  await_copies();
#pragma unroll 1
  for (unsigned chunk = threadIdx.x; chunk < kChunks; chunk += Shape::kThreads) {
    const unsigned bytes = address(chunk / Shape::kChunksPerLine, 0) % 16 / P::kSize * P::kSize;
    Bytes16* own = vectors + chunk * kPerChunk;
    Bytes16 low = own[0];
#pragma unroll
    for (unsigned i = 1; i < kPerChunk; ++i) {
      const Bytes16 high = own[i];
      own[i - 1] = slide(low, high, bytes);
      low = high;
    }
  }
  return true;
}

}  // namespace gpuscan
