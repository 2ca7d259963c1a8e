// Tree order within one thread, over its chunk.
#pragma once
#include "cursor.cuh"
#include "transfer.cuh"
#include "warp.cuh"

namespace gpuscan {

template <class Call> struct Chunk {
  using Shape = typename Call::Shape;
  using E = Elements<Call>;
  using State = StateOf<Call>;
  static constexpr int kLength = Shape::kChunk;
  // Where lines fill their tiles badly, work stops with the part in which the line ends.
  static constexpr bool kStopsEarly = Call::kPart > 0;
  static constexpr int kPart = kStopsEarly ? min(Call::kPart, kLength) : kLength;
  static constexpr int kEighth = max(kLength / 8, 2);

  const int row, number, column;  // number: which chunk of its line in the tile
  const Index start;              // its first position, in the direction of the scan
  const Index length;             // of the line
  const int inside;               // how many of its positions the line has
  Cursors<Call, typename Call::Operands> cursors;
  const typename E::Value initial;
  unsigned at_offset[(kLength + 31) / 32] = {};
  bool ends_at_offset = false;
  State lefts[8];  // the totals that the way down needs, if they are dear to work out again

  GPUSCAN_INLINE Chunk(const Tile<Call>& tile, unsigned n)
      : row(n / Shape::kColumns / Shape::kChunksPerLine),
        number(n / Shape::kColumns % Shape::kChunksPerLine),
        column(n % Shape::kColumns),
        start(tile.start() + number * kLength),
        length(tile.view().length),
        inside(kStopsEarly && !tile.holds(row, column) ? -1 : tile.positions_of(length) - number * kLength),
        cursors(tile, {row, (Call::kReverse ? Shape::kChunksPerLine - 1 - number : number) * kLength, column},
                max(min(length - 1 - start, kLength), -1)),
        initial(E::initial(cursors.at(0))) {
    if constexpr (Call::kOffsets && !Call::kReduce) {
      const unsigned* flags = tile.args.template in_scratch<unsigned>(tile.args.marks_at);
#pragma unroll
      for (int word = 0; word * 32 < kLength; ++word)
        at_offset[word] = flags[start / 32 + word] >> start % 32;
      ends_at_offset = flags[(start + kLength) / 32] >> (start + kLength) % 32 & 1;
    }
  }

  // A scan may have a result just past its last element.
  GPUSCAN_INLINE bool reaches(int k) const { return k < inside + Call::kExclusive; }

  // A packed plane has no room for columns that the tensor lacks.
  GPUSCAN_INLINE bool has_work() const {
    return kStopsEarly ? reaches(0) : Shape::kPacked == 0 || column < Shape::kPacked;
  }

  GPUSCAN_INLINE bool is_first(int k) const { return k == 0 && start == 0; }
  GPUSCAN_INLINE bool is_at_offset(int k) const {
    return k == kLength ? ends_at_offset : at_offset[k / 32] >> k % 32 & 1;
  }

  GPUSCAN_INLINE Position position(int k) const {
    // Knowing that an index is not negative spares `argmax` a test in each combine.
    using Count = typename Call::Count;
    const Count forwards = (Count(start) & Count(~Word(0) >> (65 - 8 * sizeof(Count)))) | k;
    const Index index = Call::kReverse ? length - 1 - start - k : forwards;
    return E::position(index, is_first(k) | is_at_offset(k), (k == cursors.last) | is_at_offset(k + 1));
  }

  GPUSCAN_INLINE State element(int k) {
    return E::load(cursors.at(k), position(k), is_first(k), is_at_offset(k), initial);
  }

  // `see(first, count, total)` is shown each node on the way. Whatever lies past the end of the line
  // can only reach the total of a whole line, so other calls need not pad it.
  template <int kCount, bool kPadded, class See> GPUSCAN_INLINE State node(int first, const See& see) {
    if constexpr (kPadded && kCount == kPart)
      if (first + kCount <= inside) return node<kCount, false>(first, see);
    State total;
    if constexpr (kCount == 1) {
      total = element(first);
      if (kPadded) total = first < inside ? total : E::identity();
    } else {
      const int middle = first + kCount / 2;
      const State left = node<kCount / 2, kPadded>(first, see);
      const bool has_ended = kCount > kPart && !reaches(middle);
      total = E::combine(left, has_ended ? E::identity() : node<kCount / 2, kPadded>(middle, see));
    }
    see(first, kCount, total);
    return total;
  }

  GPUSCAN_INLINE State total() {
    return node<kLength, Call::kReduce>(0, [&](int first, int count, State total) {
      if (Call::kKeepsTotals && count >= kEighth && first / count % 2 == 0 && count < kLength)
        lefts[(first + count) / kEighth] = total;
    });
  }

  // Stores all results but the last inclusive one, which belongs to a node further up the tree.
  template <bool kAfterTotal, int kCount = kLength> GPUSCAN_INLINE State scan(State prefix, int first = 0) {
    if constexpr (kCount == 1) {
      const State state = element(first);
      if (Call::kExclusive) E::store(cursors.at(first), E::before(prefix, state, initial), position(first));
      return state;
    } else {
      const int middle = first + kCount / 2;
      State left = scan<kAfterTotal, kCount / 2>(prefix, first);
      if constexpr (kAfterTotal && Call::kKeepsTotals && kCount / 2 >= kEighth) left = lefts[middle / kEighth];
      const State through_left = E::combine(prefix, left);
      store_inclusive(through_left, middle - 1);
      if (kCount > kPart && !reaches(middle)) return left;
      return E::combine(left, scan<kAfterTotal, kCount / 2>(through_left, middle));
    }
  }

  GPUSCAN_INLINE void store_inclusive(State prefix, int k = kLength - 1) {
    if (!Call::kExclusive) E::store(cursors.at(k), prefix.value, position(k));
  }
};

// A thread has one chunk, or several if they are short lines.
template <class Call> constexpr bool kHasOneChunk = Call::Shape::kLines <= Call::Shape::kThreads;

template <class Call, class Visit> GPUSCAN_INLINE void for_own_chunks(const Tile<Call>& tile, Visit visit) {
  if constexpr (kHasOneChunk<Call>) {
    visit(threadIdx.x);
  } else {
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < tile.rows * Call::Shape::kColumns; n += Call::Shape::kThreads) visit(n);
  }
}

// Once the planes have arrived. A lone chunk is set up while they are on their way.
template <class Call, class Visit> GPUSCAN_INLINE void with_own_chunks(const Tile<Call>& tile, Visit visit) {
  if constexpr (!kHasOneChunk<Call>) await_planes(tile, typename Call::Operands{});
  for_own_chunks(tile, [&](unsigned n) {
    Chunk<Call> chunk(tile, n);
    if constexpr (kHasOneChunk<Call>) await_planes(tile, typename Call::Operands{});
    visit(chunk, n);
  });
}

}  // namespace gpuscan
