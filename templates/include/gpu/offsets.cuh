// Segments given by offsets. A first kernel turns them into one flag bit a position, so that the
// work of a tile does not depend on how long its segments are.
#pragma once
#include "../elements.h"
#include "plane.cuh"

namespace gpuscan {

// The segments whose last element lies in one step of tiles, and the empty ones among them.
struct SegmentRange {
  Index begin, end;
};

GPUSCAN_INLINE Index grid_thread() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
GPUSCAN_INLINE Index grid_threads() { return Index(gridDim.x) * blockDim.x; }

// A segment that holds the starts of tiles closes the range before them, and opens the last one's.
template <class Call>
GPUSCAN_INLINE void bound_ranges(SegmentRange* ranges, Index segment, Word begin, Word end) {
  constexpr Word kPositions = Call::Shape::kPositions;
  const Word before = (max(begin, Word(1)) - 1) / kPositions, last = (end - 1) / kPositions;
  if (before < last) ranges[before].end = ranges[last].begin = segment;
}

// A thread takes kEach segments. Where they are short, several can share an atomic.
template <class Call, int kEach>
__global__ void mark_segments(const __grid_constant__ Arguments<Call> args, int) {
  const Index length = args.tensors.view.length, segments = args.tensors.view.segments;
  const auto* offsets = args.tensors.offsets();
  auto* ranges = args.template in_scratch<SegmentRange>(args.ranges_at);
  auto* flags = args.template in_scratch<unsigned>(args.flags_at);
  if (grid_thread() == 0) {
    if (offsets[0] != 0 || offsets[segments] != length) *args.bad_offsets() = 1;
    ranges[args.steps.value - 1].end = segments;
  }
  for (Index first = grid_thread() * kEach; first < segments; first += grid_threads() * kEach) {
    Index bounds[kEach + 1];
#pragma unroll
    for (int i = 0; i <= kEach; ++i) bounds[i] = offsets[min(first + i, segments)];
    Word word = 0;
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Word begin = bounds[i], end = bounds[i + 1], start = Call::kReverse ? length - end : begin;
      if (begin > end || end > Word(length)) {
        *args.bad_offsets() = 1;
      } else if (begin < end) {
        if (bits && start / 32 != word) atomicOr(flags + word, bits), bits = 0;
        word = start / 32, bits |= 1u << start % 32;
        if (Call::kReduce) bound_ranges<Call>(ranges, first + i, begin, end);
      }
    }
    if (bits) atomicOr(flags + word, bits);
  }
}

template <class Call> GPUSCAN_INLINE SegmentRange segments_ending_in(const Tile<Call>& tile) {
  const SegmentRange range = tile.args.template in_scratch<SegmentRange>(tile.args.ranges_at)[tile.step];
  const Index segment = range.begin + threadIdx.x * 16;
  if (segment <= range.end) prefetch_to_l2(tile.args.tensors.offsets() + segment);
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
  using Operator = typename Call::Operator;
  const auto* offsets = tile.args.tensors.offsets();
  // Empty segments can outnumber the positions without bound. Then each position finds its own
  // segment, and the empty ones are left to the whole GPU.
  const bool by_position = range.end - range.begin > 4 * Shape::kPositions;
  if (by_position && threadIdx.x == 0) *tile.args.empties_left() = 1;
  const unsigned count = by_position ? Shape::kPositions : max(range.end - range.begin, 0);
  for (unsigned n = threadIdx.x; n < count * Shape::kColumns * tile.rows; n += Shape::kThreads) {
    const int column = n % Shape::kColumns, row = Shape::kRows > 1 ? n / Shape::kColumns / count : 0;
    const int nth = n / Shape::kColumns - row * count;
    const Index segment = by_position ? segment_at(tile.start() + nth, offsets, range) : range.begin + nth;
    const Index end = offsets[segment + 1], last = end - 1 - tile.start();
    const bool is_empty = offsets[segment] >= end || Word(last) >= Shape::kPositions;
    if (column >= tile.columns || (by_position && last != nth)) continue;
    const Cell<Call> cell = tile.cell(row, column, segment);
    if (is_empty) Elements<Call>::store(cell, Operator::identity());
    else (cell.template write<Os>(*staged<Call, Os>({row, int(last), column})), ...);
  }
}

template <class T> GPUSCAN_INLINE T poisoned(T) {
  if constexpr (kIsFloat<T>) return cast<T>(not_a_number());
  else return T(Word(1) << (8 * sizeof(T) - 1));
}

template <class T, int kCount> GPUSCAN_INLINE Pack<T, kCount> poisoned(Pack<T, kCount> element) {
  for (T& word : element.at) word = poisoned(word);
  return element;
}

template <class Call, class... Os> GPUSCAN_INLINE void write_poison(Cell<Call> cell, List<Os...>) {
  (cell.template write<Os>(poisoned(typename Os::Type{})), ...);
}

// Seldom has work. The host cannot be told of bad offsets without a sync, so they must not leave
// plausible numbers.
template <class Call>
__global__ void finish_segments(const __grid_constant__ Arguments<Call> args, int) {
  const View<Call>& view = args.tensors.view;
  const bool is_bad = *args.bad_offsets();
  if (!is_bad && !*args.empties_left()) return;
  const Index count = view.batches * view.rows.value * view.results.value * view.columns.value;
  for (Index n = grid_thread(); n < count; n += grid_threads()) {
    Index rest = n;
    const Index column = view.columns.split(rest), position = view.results.split(rest);
    const Index row = view.rows.split(rest);
    const Cell<Call> cell{args.tensors, {rest, row, column}, position};
    if (is_bad) write_poison(cell, typename Call::Outputs{});
    else if (args.tensors.offsets()[position] == args.tensors.offsets()[position + 1])
      Elements<Call>::store(cell, Call::Operator::identity());
  }
}

}  // namespace gpuscan
