// One thread's walk along a bundle: neighbouring rows, within one segment. It copies a tile of each
// input to a buffer, steps kLanes lines at a time through it, and copies the outputs out.
#pragma once
#include "../../cpu/loops.h"  // first, for its pragmas

#include "../place.h"
#include "moves.h"

namespace gpuscan::cpu {

struct BundleShape {
  int lines, positions;  // of a tile; multiples of the lanes, and of the checkpoints' interval
};

template <class Spec, int kLanes, class = typename Spec::Operands> class Bundle;

template <class Spec, int kLanes, class... Os> class Bundle<Spec, kLanes, List<Os...>> {
  using Loop = typename Spec::Loop;
  using States = typename Spec::template States<kLanes>;
  template <class O> using Component = typename ComponentOf<typename O::Type>::Type;
  template <class O> static constexpr bool kMoves = O::kLayout != Layout::per_line;

  const Tensors<Spec>& tensors;
  const BundleShape shape;
  States* const states;
  char* buffers[sizeof...(Os)];
  LineIndex first;
  int lines;
  Segment segment;

  // The spare cache line keeps blocks from falling in the same sets of the cache.
  template <class O> static Index block_bytes(BundleShape shape) {
    const Index entries = kMoves<O> ? shape.positions / kPositionsPerEntry<Spec, O> : 1;
    return covering(entries * sizeof(typename O::Type) * kLanes, kCacheLine) * kCacheLine + kCacheLine * kMoves<O>;
  }

  static Index states_bytes(BundleShape shape) { return covering(shape.lines / kLanes * sizeof(States), kCacheLine) * kCacheLine; }

  // Where the next tile lies in memory. Step k of a block prefetches its share of that, which lies at
  // `first + k % kLanes * near + k / kLanes * far`, so that memory and arithmetic overlap.
  struct Ahead {
    const char* first;
    Index near, far;
  } ahead[sizeof...(Os)] = {};

  struct Block {
    char* data[sizeof...(Os)];
    Ahead ahead[sizeof...(Os)];
  };

  template <class O> static constexpr bool kPrefetches = kLanes > 1 && kMoves<O> && O::kIndexing == Indexing::own;

  // After the segment's last tile comes the first of the next bundle.
  template <class O> GPUSCAN_INLINE void look_ahead(int origin) {
    if constexpr (kPrefetches<O>) {
      const Patch own = patch<O>(origin, 0, 1);
      const bool is_last = Spec::kReverse ? origin <= segment.begin : origin + shape.positions >= segment.end;
      const int first = (Spec::kReverse ? segment.end - 1 : segment.begin) / shape.positions * shape.positions;
      const int next = is_last ? first : origin + (Spec::kReverse ? -shape.positions : shape.positions);
      const bool has_contiguous_lines = own.position_stride == sizeof(typename O::Type);
      ahead[O::kIndex] = {own.memory + (next - origin) * own.position_stride + is_last * shape.lines * own.line_stride,
                          has_contiguous_lines ? own.line_stride : own.position_stride, kLanes * own.position_stride};
    }
  }

  template <class O> static GPUSCAN_INLINE void prefetch(const Block& block, size_t k) {
    if constexpr (kPrefetches<O>) {
      const Ahead& next = block.ahead[O::kIndex];
      const char* const address = next.first + k % kLanes * next.near + k / kLanes * next.far;
      for (int at = 0; at < kLanes * sizeof(typename O::Type); at += kCacheLine) __builtin_prefetch(address + at, 0, 2);
    }
  }

  // The Accessor of one lane, at position k of the tile.
  struct At {
    const Block& block;
    const Index k, lane;

    template <class O> GPUSCAN_INLINE Component<O>* components() const {
      const Index entry = kMoves<O> ? k / kPositionsPerEntry<Spec, O> : 0;
      return reinterpret_cast<Component<O>*>(block.data[O::kIndex]) + entry * kComponents<typename O::Type> * kLanes + lane;
    }

    template <class O> GPUSCAN_INLINE typename O::Type read() const {
      typename O::Type element;
#pragma GCC unroll 512
      for (int n = 0; n < kComponents<typename O::Type>; ++n) components_of(element)[n] = components<O>()[n * kLanes];
      return element;
    }

    template <class O> GPUSCAN_INLINE void write(typename O::Type element) const {
#pragma GCC unroll 512
      for (int n = 0; n < kComponents<typename O::Type>; ++n) components<O>()[n * kLanes] = components_of(element)[n];
    }
  };

  template <class O> GPUSCAN_INLINE Ahead ahead_of(int block) const {
    if constexpr (!kPrefetches<O>) return {};
    const Ahead& all = ahead[O::kIndex];
    return {all.first + block * kLanes * tensors.view.strides[O::kIndex].row * Index(sizeof(typename O::Type)), all.near, all.far};
  }

  GPUSCAN_INLINE Block block_at(int number) const {
    return {{buffers[Os::kIndex] + number * block_bytes<Os>(shape)...}, {ahead_of<Os>(number)...}};
  }

  // Positions `begin` to `end` of the tile that starts at `origin`.
  template <class O> GPUSCAN_INLINE Patch patch(int origin, int begin, int end) const {
    constexpr int kPer = kPositionsPerEntry<Spec, O>, kSize = sizeof(typename O::Type);
    const auto& stride = tensors.view.strides[O::kIndex];
    const Index row = O::kIndexing == Indexing::partial_sum ? first.row / Spec::kSummedLines : first.row;
    const GlobalAccessor<Spec> at{tensors, {first.batch, row, first.column}, segment.entry<Spec, O>(origin + begin)};
    return {reinterpret_cast<char*>(at.template address<O>()),
            buffers[O::kIndex] + begin / kPer * kSize * kLanes,
            lines,
            (end - 1) / kPer - begin / kPer + 1,
            kComponents<typename O::Type>,
            stride.row * kSize,
            stride.position[0] * kSize,
            block_bytes<O>(shape)};
  }

  // In tree order, and padded with zeros, as on a GPU.
  template <class T> GPUSCAN_OUTLINED static void store_sums(Patch patch) {
    constexpr int kLines = Spec::kSummedLines;
    for (Index first = 0; first < patch.lines; first += kLines, patch.memory += patch.line_stride) {
      for (Index row = 0; row < patch.positions * patch.components; ++row) {
        T terms[kLines] = {};
        for (Index line = first; line < min(first + kLines, patch.lines); ++line)
          terms[line - first] = reinterpret_cast<T*>(patch.buffer + line / kLanes * patch.block_stride)[row * kLanes + line % kLanes];
        for (int count = kLines / 2; count > 0; count /= 2)
          for (int n = 0; n < count; ++n) terms[n] = terms[2 * n] + terms[2 * n + 1];
        reinterpret_cast<T*>(patch.memory + row / patch.components * patch.position_stride)[row % patch.components] = terms[0];
      }
    }
  }

  template <class O, bool kWanted> GPUSCAN_INLINE void transfer(int origin = 0, int begin = 0, int end = 1) const {
    if constexpr (kWanted && O::kIndexing == Indexing::partial_sum) {
      store_sums<Component<O>>(patch<O>(origin, begin, end));
    } else if constexpr (kWanted) {
      if (O::kIndexing == Indexing::own ? tensors.view.length > 0 : !kIsOutput<O> || segment.writes<Spec, O>())
        move<Unsigned<sizeof(Component<O>)>, kLanes, kIsOutput<O>>(patch<O>(origin, begin, end));
    }
  }

  template <class Visit> static GPUSCAN_INLINE void for_lanes(Visit visit) {
    if constexpr (kLanes == 1) visit(0);
    else in_lanes<kLanes>(0, visit);
  }

  // Positions `begin` to `end` of the tile, which lie between two checkpoints if there are any.
  GPUSCAN_INLINE void walk_chunk(const Block& block, States& state, Place origin, int begin, int end) const {
    auto place = [=](int k) GPUSCAN_INLINE_LAMBDA { return Place{origin.index + k, origin.in_lowest_segment, origin.in_highest_segment}; };
    for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { Loop::save(At{block, begin, lane}, state.get(lane)); });

    typename Spec::template ReplayedStates<kLanes> before[Spec::kReplays ? Spec::kInterval : 1];
    if constexpr (Spec::kReplays) {
      constexpr int kStep = Spec::kReverse ? 1 : -1;
      int k = Spec::kReverse ? begin : end - 1;
      for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { before[k - begin].set(lane, Loop::restore(At{block, k, lane})); });
      for (int left = end - begin - 1; left > 0; --left, k += kStep)
        for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA {
          before[k - begin + kStep].set(lane, Loop::replay(At{block, k, lane}, place(k), before[k - begin].get(lane)));
        });
    }
    for (Index n = begin; n < end; ++n) {
      const Index k = Spec::kReverse ? begin + end - 1 - n : n;
      (prefetch<Os>(block, k), ...);
      const auto& replayed = before[Spec::kReplays ? k - begin : 0];
      for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA {
        state.set(lane, Loop::step(At{block, k, lane}, place(k), state.get(lane), replayed.get(lane)));
      });
    }
  }

  // Calls `visit(start, begin, end)` for each aligned run of `size` positions that the range touches,
  // in the loop's direction. Its `begin` and `end` count from the run's start.
  template <class Visit> static GPUSCAN_INLINE void for_runs(int begin, int end, int size, Visit visit) {
    const int lowest = begin / size, highest = (end - 1) / size;
    for (int n = lowest; begin < end && n <= highest; ++n) {
      const int start = (Spec::kReverse ? lowest + highest - n : n) * size;
      visit(start, max(begin - start, 0), min(end - start, size));
    }
  }

  GPUSCAN_OUTLINED void walk_block(int number, int origin, int begin, int end) const {
    const Block block = block_at(number);
    const Place place = segment.at(origin);
    States state = states[number];
    if constexpr (Spec::kInterval == 0) {
      walk_chunk(block, state, place, begin, end);
    } else {
      for_runs(begin, end, Spec::kInterval, [&](int start, int begin, int end) GPUSCAN_INLINE_LAMBDA {
        walk_chunk(block, state, place, start + begin, start + end);
      });
    }
    states[number] = state;
  }

 public:
  static Index bytes(BundleShape shape) { return states_bytes(shape) + shape.lines / kLanes * (0 + ... + block_bytes<Os>(shape)); }

  // `memory` has been cleared. Spare lanes step through it too, and stray denormals would be slow.
  Bundle(const Tensors<Spec>& tensors, BundleShape shape, char* memory)
      : tensors(tensors), shape(shape), states(reinterpret_cast<States*>(memory)) {
    memory += states_bytes(shape);
    ((buffers[Os::kIndex] = memory, memory += shape.lines / kLanes * block_bytes<Os>(shape)), ...);
  }

  void walk(LineIndex first_line, Index segment_number) {
    first = first_line, lines = min(tensors.view.rows.value - first.row, shape.lines);
    segment = Segment::of(tensors, segment_number);
    const int blocks = covering(lines, kLanes);
    (transfer<Os, kIsInput<Os> && !kMoves<Os>>(), ...);
    for (int line = 0; line < blocks * kLanes; ++line)
      states[line / kLanes].set(line % kLanes, Loop::start(At{block_at(line / kLanes), 0, line % kLanes}, segment.at(0)));

    for_runs(segment.begin, segment.end, shape.positions, [&](int origin, int begin, int end) {
      (transfer<Os, kIsInput<Os> && kMoves<Os>>(origin, begin, end), ...);
      (look_ahead<Os>(origin), ...);
      for (int block = 0; block < blocks; ++block) walk_block(block, origin, begin, end);
      (transfer<Os, kIsOutput<Os> && kMoves<Os>>(origin, begin, end), ...);
    });

    for (int line = 0; line < lines; ++line)
      Loop::finish(At{block_at(line / kLanes), 0, line % kLanes}, segment.at(0), states[line / kLanes].get(line % kLanes));
    (transfer<Os, kIsOutput<Os> && !kMoves<Os>>(), ...);
  }
};

}  // namespace gpuscan::cpu
