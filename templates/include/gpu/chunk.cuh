// Tree order within one thread, over its chunk.
#pragma once
#include "cursor.cuh"
#include "segment_numbers.cuh"
#include "transfer.cuh"
#include "warp.cuh"

namespace gpuscan {

// A thread has one chunk, or several if they are short lines.
template <class Spec> constexpr bool kHasOneChunk = Spec::Shape::kLines <= Spec::Shape::kThreads;

template <class Spec> struct Chunk {
  using Shape = typename Spec::Shape;
  using E = Elements<Spec>;
  using State = StateOf<Spec>;
  static constexpr int kLength = Shape::kChunk;
  // Where lines fill their tiles badly, a thread checks every kEarlyExitStep positions whether its
  // line has ended.
  static constexpr bool kStopsEarly = Spec::kEarlyExitStep > 0;
  static constexpr int kEarlyExitStep = kStopsEarly ? min(Spec::kEarlyExitStep, kLength) : kLength;
  // Under kKeepsTotals, only nodes of at least this many positions are kept, so there are at most 7.
  static constexpr int kEighth = max(kLength / 8, 2);

  static constexpr int kNoTail = Spec::kReverse ? 0 : kLength;

  const View<Spec>& view;
  const int row, number, column;  // number: which chunk of its line in the tile
  const Index start;              // its first position, in the direction of the scan
  const Index length;             // of the line
  const int inside;               // how many of its positions the line has
  Cursors<Spec, typename Spec::Operands> cursors;
  const typename E::Value initial;
  // With offsets, in a scan:
  unsigned at_offset[(kLength + 31) / 32] = {};
  bool ends_at_offset = false;
  const int* segment_numbers = nullptr;  // by position; see mark_segments
  int tail_edge = kNoTail;               // the k at which the tail begins, or in reverse has ended
  // In a reduction or a transform:
  int segments[kLength] = {};
  const int tail_number;
  State left_totals[8];  // the totals that the way down needs, if recomputing them is expensive

  GPUSCAN_INLINE Chunk(const Tile<Spec>& tile, unsigned n)
      : view(tile.view()),
        row(n / Shape::kColumns / Shape::kChunksPerLine),
        number(n / Shape::kColumns % Shape::kChunksPerLine),
        column(n % Shape::kColumns),
        start(tile.start() + number * kLength),
        length(tile.view().length),
        inside(kStopsEarly && !tile.holds(row, column) ? -1 : tile.positions_of(length) - number * kLength),
        cursors(tile, {row, (Spec::kReverse ? Shape::kChunksPerLine - 1 - number : number) * kLength, column},
                max(min(length - 1 - start, kLength), -1)),
        initial(E::initial(cursors.at(0))),
        tail_number(tile.view().segments) {
    if constexpr (Spec::kOffsets && Spec::kScan) {
      // Unless the formula restarts itself, the tail is one more segment here, and finish_tail corrects it.
      const Index covered = tile.args.tensors.offsets()[tile.view().segments];
      if (!Spec::kRestartsAtOffsets) tail_edge = min(max((Spec::kReverse ? length - covered : covered) - start, 0), kLength);
      const unsigned* flags = tile.args.template in_scratch<unsigned>(tile.args.marks_at);
#pragma unroll
      for (int word = 0; word * 32 < kLength; ++word)
        at_offset[word] = flags[start / 32 + word] >> start % 32;
      segment_numbers = tile.args.template in_scratch<int>(tile.args.numbers_at) + start;
      ends_at_offset = flags[(start + kLength) / 32] >> (start + kLength) % 32 & 1;
      if constexpr (kHasOneChunk<Spec>) __syncwarp();  // or ptxas starts these loads only once the tile has arrived
    }
  }

  // Into registers, all at once: loads from shared memory cannot pass the stores of earlier results.
  GPUSCAN_INLINE void read_segments() {
    using Numbers = SegmentNumbers<Spec>;
#pragma unroll
    for (int k = 0; Numbers::kAreKept && k < kLength; k += Numbers::kWidth) {
      const auto some = Numbers::some(number * kLength + k);
      memcpy(segments + k, &some, sizeof some);
    }
  }

  // A scan may have a result just past its last element.
  GPUSCAN_INLINE bool reaches(int k) const { return k < inside + Spec::kExclusive; }

  // A packed shared tile has no room for columns that the tensor lacks.
  GPUSCAN_INLINE bool has_work() const {
    return kStopsEarly ? reaches(0) : Shape::kPacked == 0 || column < Shape::kPacked;
  }

  GPUSCAN_INLINE bool is_first(int k) const { return k == 0 && start == 0; }
  GPUSCAN_INLINE bool is_at_offset(int k) const {
    return k == kLength ? ends_at_offset : at_offset[k / 32] >> k % 32 & 1;
  }

  GPUSCAN_INLINE Position position(int k) const {
    // Knowing that an index is not negative spares `argmax` a test in each combine.
    using Count = typename Spec::Count;
    const Count forwards = (Count(start) & Count(~Word(0) >> (65 - 8 * sizeof(Count)))) | k;
    const Index index = Spec::kReverse ? length - 1 - start - k : forwards;
    const Ends of_line{is_first(k), k == cursors.last};
    const Ends of_segment{bool(of_line.opens | is_at_offset(k)), bool(of_line.closes | is_at_offset(k + 1))};
    const Index in_memory = view.in_memory(index);
    if constexpr (!Spec::kScan)
      return E::position(in_memory, of_line, of_segment, segments[k], Spec::kOffsets && segments[k] == tail_number);
    const bool is_numbered = Spec::kNumbersSegments && (of_segment.opens | of_segment.closes);
    return E::position(in_memory, of_line, of_segment, is_numbered ? segment_numbers[k] : 0, (k < tail_edge) == Spec::kReverse);
  }

  GPUSCAN_INLINE State element(int k) {
    return E::load(cursors.at(k), position(k), is_first(k), is_at_offset(k), initial);
  }

  // The total of kCount positions from `first`. It calls `visit(first, count, total)` for each node.
  // kPadded puts the identity past the end of the line. A scan need not, since it stores nothing there.
  template <int kCount, bool kPadded, class Visit> GPUSCAN_INLINE State node(int first, const Visit& visit) {
    if constexpr (kPadded && kCount == kEarlyExitStep)
      if (first + kCount <= inside) return node<kCount, false>(first, visit);
    State total;
    if constexpr (kCount == 1) {
      total = element(first);
      if (kPadded) total = first < inside ? total : E::identity();
    } else {
      const int middle = first + kCount / 2;
      const State left = node<kCount / 2, kPadded>(first, visit);
      const bool has_ended = kCount > kEarlyExitStep && !reaches(middle);
      total = E::combine(left, has_ended ? E::identity() : node<kCount / 2, kPadded>(middle, visit));
    }
    visit(first, kCount, total);
    return total;
  }

  // A reduction applies a mask that is the same all along the line once, to the total. So this takes such a
  // mask off the elements, and returns whether it kept them.
  GPUSCAN_INLINE bool remove_line_mask(List<>) { return true; }
  template <class Mask> GPUSCAN_INLINE bool remove_line_mask(List<Mask>) {
    bool was_kept = true;
    if constexpr (Spec::kReduce && Mask::kLayout == Layout::per_line) {
      auto& flag = static_cast<Cursor<Spec, Mask>&>(cursors).held;
      was_kept = cast<bool>(flag), flag = cast<typename Mask::Type>(true);
    }
    return was_kept;
  }

  GPUSCAN_INLINE State total() {
    const bool is_kept = remove_line_mask(typename Spec::Mask{});
    return E::or_identity(is_kept, node<kLength, Spec::kTotals>(0, [&](int first, int count, State total) {
      if (Spec::kKeepsTotals && count >= kEighth && first / count % 2 == 0 && count < kLength)
        left_totals[(first + count) / kEighth] = total;
    }));
  }

  // The down-sweep; it returns the total. It stores every result but the last inclusive one, which in
  // tree order is the prefix through a larger node, and so comes from the caller.
  template <bool kAfterTotal, int kCount = kLength> GPUSCAN_INLINE State scan(State prefix, int first = 0) {
    if constexpr (kCount == 1) {
      const State state = element(first);
      if (Spec::kExclusive) E::store(cursors.at(first), E::before(prefix, state, initial), position(first));
      return state;
    } else {
      const int middle = first + kCount / 2;
      State left = scan<kAfterTotal, kCount / 2>(prefix, first);
      if constexpr (kAfterTotal && Spec::kKeepsTotals && kCount / 2 >= kEighth) left = left_totals[middle / kEighth];
      const State through_left = E::combine(prefix, left);
      store_inclusive(through_left, middle - 1);
      if (kCount > kEarlyExitStep && !reaches(middle)) return left;
      return E::combine(left, scan<kAfterTotal, kCount / 2>(through_left, middle));
    }
  }

  GPUSCAN_INLINE void store_inclusive(State prefix, int k = kLength - 1) {
    if (!Spec::kExclusive) E::store(cursors.at(k), prefix.value, position(k));
  }

  // Of a transform. `summary_at(k)` gives that of the k-th element's line or segment.
  template <class SummaryAt> GPUSCAN_INLINE void finish(SummaryAt summary_at) {
#pragma unroll
    for (int k = 0; k < kLength; ++k) {
      if (kStopsEarly && k % kEarlyExitStep == 0 && !reaches(k)) return;
      E::store(cursors.at(k), summary_at(k), position(k));
    }
  }

  // A formula that restarts itself has few instructions to spare. So warps that lack the line's end and
  // its tail run a copy of `sweep` in which the compiler knows that. On an H100 it saves 3 to 18%.
  template <class Sweep> GPUSCAN_INLINE void with_fast_path(Sweep sweep) {
    if constexpr (Spec::kOffsets && !Spec::kRestartsAtOffsets)
      if (__all_sync(0xffffffffu, (cursors.last == kLength) & (tail_edge == kNoTail)))
        return cursors.last = kLength, tail_edge = kNoTail, sweep();
    sweep();
  }
};

template <class Spec, class Visit> GPUSCAN_INLINE void for_own_chunks(const Tile<Spec>& tile, Visit visit) {
  if constexpr (kHasOneChunk<Spec>) {
    visit(threadIdx.x);
  } else {
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < tile.rows * Spec::Shape::kColumns; n += Spec::Shape::kThreads) visit(n);
  }
}

// Visits the thread's chunks once the loads have arrived. A single chunk is set up while they are in flight.
template <class Spec, class Visit> GPUSCAN_INLINE void with_own_chunks(const Tile<Spec>& tile, Visit visit) {
  if constexpr (!kHasOneChunk<Spec>) await_loads(tile, typename Spec::Operands{});
  for_own_chunks(tile, [&](unsigned n) {
    Chunk<Spec> chunk(tile, n);
    if constexpr (kHasOneChunk<Spec>) await_loads(tile, typename Spec::Operands{});
    chunk.read_segments();
    visit(chunk, n);
  });
}

}  // namespace gpuscan
