// Segments given by offsets. A first kernel turns them into one flag bit a position, so that the
// work of a tile does not depend on how long its segments are.
#pragma once
#include "../elements.h"
#include "plane.cuh"

namespace gpuscan {

// The segments whose last element lies in one step of tiles.
struct SegmentRange {
  Index begin, end;
};

GPUSCAN_INLINE Index grid_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
GPUSCAN_INLINE Index grid_threads() { return Index(gridDim.x) * blockDim.x; }

template <class Call> GPUSCAN_INLINE Index count_results(const View<Call>& view) {
  return view.batches * view.rows.value * view.results.value * view.columns.value;
}

template <class Call> GPUSCAN_INLINE Cell<Call> nth_result(const Tensors<Call>& tensors, Index n) {
  const View<Call>& view = tensors.view;
  const Index column = Call::Shape::kColumns > 1 ? view.columns.split(n) : 0;
  if (n < view.results.value) return {tensors, {0, 0, column}, n};
  const Index position = view.results.split(n), row = view.rows.split(n);
  return {tensors, {n, row, column}, position};
}

// Checks offset j, and marks the segment that it closes.
template <class Call> GPUSCAN_INLINE void mark_segment(const Arguments<Call>& args, Index j) {
  const auto* offsets = args.tensors.offsets;
  const Index length = args.tensors.view.length, segments = args.tensors.view.segments;
  const Index end = offsets[j], begin = j > 0 ? offsets[j - 1] : 0;
  if (begin < 0 || end < begin || end > length || (j == 0 && end != 0) || (j == segments && end != length)) {
    *args.bad_offsets() = 1;
  } else if (begin < end) {
    const Word first = Call::kReverse ? length - end : begin;
    atomicOr(args.template in_scratch<unsigned>(args.flags_at) + first / 32, 1u << first % 32);
    if constexpr (Call::kReduce) {
      // A segment that holds the starts of tiles closes the range before them, and opens the last one's.
      constexpr Word kPositions = Call::Shape::kPositions;
      const Word first_step = (begin + kPositions - 1) / kPositions, last_step = (end - 1) / kPositions;
      auto* ranges = args.template in_scratch<SegmentRange>(args.ranges_at);
      if (first_step <= last_step && first_step > 0) ranges[first_step - 1].end = j - 1;
      if (first_step <= last_step) ranges[last_step].begin = j - 1;
      if (end == length) ranges[last_step].end = j;
    }
  }
}

// A reduction's empty segments lie in no tile, so they get their results here, while the offsets
// are in cache.
template <class Call>
__global__ void mark_segments(const __grid_constant__ Arguments<Call> args, int) {
  const auto* offsets = args.tensors.offsets;
  const Index segments = args.tensors.view.segments;
  const Index results = Call::kReduce ? count_results(args.tensors.view) : 0;
  for (Index n = grid_thread(); n <= max(segments, results); n += grid_threads()) {
    if (n <= segments) mark_segment(args, n);
    if (n >= results) continue;
    const Cell<Call> cell = nth_result(args.tensors, n);
    if (offsets[cell.position] == offsets[cell.position + 1])
      Elements<Call>::store(cell, Call::Operator::identity());
  }
}

template <class Call> GPUSCAN_INLINE SegmentRange segments_ending_in(const Tile<Call>& tile) {
  const SegmentRange range = tile.args.template in_scratch<SegmentRange>(tile.args.ranges_at)[tile.step];
  const Index segment = range.begin + threadIdx.x * 16;
  if (segment <= range.end) prefetch_to_l2(tile.args.tensors.offsets + segment);
  return range;
}

// The segment that holds a position.
template <class Offset>
GPUSCAN_INLINE Index segment_at(Index position, const Offset* offsets, SegmentRange range) {
  while (range.end - range.begin > 1) {
    const Index middle = (range.begin + range.end) / 2;
    (offsets[middle] <= position ? range.begin : range.end) = middle;
  }
  return range.begin;
}

// A segment's total is the scan at its last element.
template <class Call, class... Os>
GPUSCAN_INLINE void flush_segment_totals(const Tile<Call>& tile, SegmentRange range, List<Os...>) {
  using Shape = typename Call::Shape;
  const auto* offsets = tile.args.tensors.offsets;
  // Empty segments can outnumber the positions without bound; then each position finds its own.
  const bool by_position = range.end - range.begin > Shape::kPositions;
  const unsigned count = by_position ? Shape::kPositions : max(range.end - range.begin, 0);
  for (unsigned n = threadIdx.x; n < count * Shape::kColumns * tile.rows; n += Shape::kThreads) {
    const int column = n % Shape::kColumns, row = Shape::kRows > 1 ? n / Shape::kColumns / count : 0;
    const int nth = n / Shape::kColumns - row * count;
    const Index segment = by_position ? segment_at(tile.start() + nth, offsets, range) : range.begin + nth;
    const Index end = offsets[segment + 1], slot = end - 1 - tile.start();
    if (column >= tile.columns || offsets[segment] >= end || Word(slot) >= Shape::kPositions) continue;
    if (by_position && slot != nth) continue;
    const Cell<Call> cell = tile.cell(row, column, segment);
    (cell.template write<Os>(*staged<Call, Os>({row, int(slot), column})), ...);
  }
}

template <class T> GPUSCAN_INLINE T poison() {
  if constexpr (kIsFloat<T>) return cast<T>(not_a_number());
  else return T(Word(1) << (8 * sizeof(T) - 1));
}

template <class Call, class... Os> GPUSCAN_INLINE void write_poison(Cell<Call> cell, List<Os...>) {
  (cell.template write<Os>(poison<typename Os::Type>()), ...);
}

// The host cannot be told without a sync, so bad offsets must not leave plausible numbers.
template <class Call>
__global__ void poison_if_bad(const __grid_constant__ Arguments<Call> args, int) {
  if (!*args.bad_offsets()) return;
  for (Index n = grid_thread(); n < count_results(args.tensors.view); n += grid_threads())
    write_poison(nth_result(args.tensors, n), typename Call::Outputs{});
}

}  // namespace gpuscan
