// Which segments a tile of a reduction or a transform holds, and the segment of each of its positions.
// The tail, which no segment covers, has the number after the last segment's.
#pragma once
#include "shared_tile.cuh"

namespace gpuscan {

// The last of `count` segments that begins at or before a position. kLanes lanes search together.
template <int kLanes, class Offset>
GPUSCAN_INLINE Index segment_at(Index position, const Offset* offsets, Index first, Index count) {
  while (count > 1) {
    const Index step = (count + max(kLanes, 2) - 1) / max(kLanes, 2);
    const Index probe = kLanes > 1 ? threadIdx.x % 32 * step : step;
    const bool is_before = probe == 0 || (probe < count && offsets[first + probe] <= position);
    const Index passed = (kLanes > 1 ? __popc(__ballot_sync(0xffffffffu, is_before)) - 1 : is_before) * step;
    first += passed;
    count = min(step, count - passed);
  }
  return first;
}

// A segment's number, in halves, so that a later call cannot take either word for a tagged total.
struct alignas(16) SegmentMark {
  Word low, high;

  GPUSCAN_INLINE Index number() const { return high << 32 | low; }
};

// The segments from `first` up to `last` end in the tile, and `last` continues into the next.
template <class Spec> struct TileSegments {
  static constexpr int kPositions = Spec::Shape::kPositions;
  const Tile<Spec>& tile;
  const Index first = Spec::kLevels > 0 ? mark(0) : 0, last = Spec::kLevels > 0 ? mark(1) : tile.view().segments;
  const int positions = tile.positions_of(tile.view().length);

  GPUSCAN_INLINE Index mark(int steps_ahead) const {
    return tile.args.template in_scratch<SegmentMark>(tile.args.marks_at)[tile.step + steps_ahead].number();
  }

  // Where a segment begins, counted from the tile's start.
  GPUSCAN_INLINE Index bound(Index segment) const { return Word(tile.args.tensors.offsets()[segment]) - tile.start(); }
  GPUSCAN_INLINE int within_tile(Index bound) const { return min(max(bound, 0), positions); }

  // Whether `last` is a segment, and not the tail. It is then *open*: the tile cannot know its total.
  GPUSCAN_INLINE bool has_open_segment() const { return Spec::kLevels > 0 && last < tile.view().segments; }
  GPUSCAN_INLINE int start_of_open_segment() const { return has_open_segment() ? within_tile(bound(last)) : kPositions; }

  // Empty segments can outnumber the positions without bound. Then each position looks for its own
  // segment, and the empty ones are left to the whole GPU.
  GPUSCAN_INLINE bool are_crowded() const { return last - first > 4 * kPositions; }
};

// A number for each position, in shared memory after the operands' tiles.
template <class Spec> struct SegmentNumbers {
  using Shape = typename Spec::Shape;
  static constexpr bool kAreKept = Spec::kNumbersSegments && !Spec::kScan;
  static constexpr int kChunk = Shape::kChunk, kWidth = min(kChunk, 4);
  static constexpr int kPitch = kChunk + (kChunk > 4 ? 4 : 0);  // the padding avoids bank conflicts
  static constexpr int kBytes = kAreKept ? (Shape::kChunksPerLine * kPitch + 3) / 4 * 16 : 0;
  using Some = Vector<int, kWidth>;

  static GPUSCAN_INLINE int& at(unsigned position) {
    return reinterpret_cast<int*>(gpuscan_shared + kSharedTileBytes<Spec>)[position / kChunk * kPitch + position % kChunk];
  }
  static GPUSCAN_INLINE Some& some(unsigned position) { return reinterpret_cast<Some&>(at(position)); }

  // The whole block calls it. The numbers may be read after its next barrier.
  static GPUSCAN_INLINE void write(const TileSegments<Spec>& segments) {
    if (segments.are_crowded()) return search(segments);
    for (unsigned position = threadIdx.x * kWidth; position < Shape::kPositions; position += Shape::kThreads * kWidth)
      some(position) = {};
    __syncthreads();
    mark_starts(segments);
    __syncthreads();
    if (threadIdx.x < Shape::kChunksPerLine) spread(threadIdx.x * kChunk);
  }

 private:
  static GPUSCAN_INLINE void search(const TileSegments<Spec>& segments) {
    const Tile<Spec>& tile = segments.tile;
    if (threadIdx.x == 0) tile.args.empties_left().raise();
#pragma unroll 1
    for (unsigned position = threadIdx.x; position < Shape::kPositions; position += Shape::kThreads)
      at(position) = segment_at<1>(tile.start() + position, tile.args.tensors.offsets(), segments.first,
                                   segments.last + 1 - segments.first);
  }

  // Each segment writes its number at its first position in each chunk.
  static GPUSCAN_INLINE void mark_starts(const TileSegments<Spec>& segments) {
#pragma unroll 1
    for (Index segment = segments.first + threadIdx.x; segment <= segments.last; segment += Shape::kThreads) {
      const bool is_last = segment == segments.last;
      const Index begin = segments.bound(segment), end = is_last ? begin : segments.bound(segment + 1);
      if (begin > end) segments.tile.args.bad_offsets().raise();
      const int to = is_last ? segments.positions : segments.within_tile(end);
#pragma unroll 1
      for (int position = segments.within_tile(begin); position < to; position = (position | (kChunk - 1)) + 1)
        at(position) = segment;
    }
  }

  // Numbers only grow, so a running maximum fills the rest of a chunk.
  static GPUSCAN_INLINE void spread(unsigned first) {
    int highest = 0;
#pragma unroll
    for (int k = 0; k < kChunk; k += kWidth) {
      Some numbers = some(first + k);
#pragma unroll
      for (int& number : numbers.at) number = highest = max(highest, number);
      some(first + k) = numbers;
    }
  }
};

// Shared memory holds the operands' tiles, any numbers, and then the tree's totals.
template <class Spec> constexpr int kTreeAt = kSharedTileBytes<Spec> + SegmentNumbers<Spec>::kBytes;

}  // namespace gpuscan
