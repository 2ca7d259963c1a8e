// One thread's walk along a bundle: neighbouring rows, within one segment. It copies a tile of each
// input to a buffer, steps kLanes lines at a time through it, and copies the outputs out.
#pragma once
#include "lanes.h"  // first, for its pragmas

#include "moves.h"
#include "partial_sums.h"

namespace gpuscan::cpu {

struct BundleShape {
  int lines, positions;  // of a tile; multiples of the lanes, and of the checkpoints' interval
};

template <class Spec, int kLanes, class = typename Spec::Operands> class Bundle;

template <class Spec, int kLanes, class... Os> class Bundle<Spec, kLanes, List<Os...>> {
  using Loop = typename Spec::Loop;
  using States = typename Loop::template State<Lanes<Spec, kLanes>>;
  template <class O> static constexpr bool kMoves = O::kLayout != Layout::per_line;
  // All the lanes read such an input at once, so it needs no buffer.
  template <class O> static constexpr bool kIsShared = O::kLayout == Layout::broadcast;
  // What a buffer holds. Partial sums are rounded only when they are stored.
  template <class O> using Held = Either<O::kIndexing == Indexing::partial_sum, Widened<O>, Component<O>>;
  template <class O> static constexpr int kHeldBytes = kIsShared<O> ? 0 : kComponents<typename O::Type> * sizeof(Held<O>);

  const Tensors<Spec>& tensors;
  const BundleShape shape;
  States* const states;
  char* buffers[sizeof...(Os)];
  LineIndex first;
  int lines;
  Segment segment;

  // The spare cache line keeps blocks from falling in the same sets of the cache.
  template <class O> static Index block_bytes(BundleShape shape) {
    if (kIsShared<O>) return 0;
    const Index entries = kMoves<O> ? shape.positions / kPositionsPerEntry<Spec, O> : 1;
    return covering(entries * kHeldBytes<O> * kLanes, kCacheLine) * kCacheLine + kCacheLine * kMoves<O>;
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
    Index shared_strides[sizeof...(Os)];  // from one position to the next
  };

  template <class O> static constexpr bool kPrefetches = kLanes > 1 && kMoves<O> && !kIsShared<O> && O::kIndexing == Indexing::own;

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

  // The Accessor of one lane at position k of the tile, and of one entry of the wide dim.
  struct At {
    const Block& block;
    const Index k, lane, wide_entry;

    template <class T> GPUSCAN_INLINE T& operator[](Pack<T, kLanes>& scalar) const { return scalar.at[lane]; }
    template <class T> GPUSCAN_INLINE T operator[](const Pack<T, kLanes>& scalar) const { return scalar.at[lane]; }
    template <class T> GPUSCAN_INLINE T& operator[](Entries<T, Spec::kWidth, kLanes>& wide) const { return wide.at[wide_entry][lane]; }
    template <class T> GPUSCAN_INLINE T operator[](const Entries<T, Spec::kWidth, kLanes>& wide) const { return wide.at[wide_entry][lane]; }
    GPUSCAN_INLINE Index entry() const { return wide_entry; }

    template <class O> GPUSCAN_INLINE Held<O>* components() const {
      const Index entry = kMoves<O> ? k / kPositionsPerEntry<Spec, O> : 0;
      Held<O>* const first = reinterpret_cast<Held<O>*>(block.data[O::kIndex]);
      if constexpr (kIsShared<O>) return first + k * block.shared_strides[O::kIndex];
      else return first + entry * kComponents<typename O::Type> * kLanes + lane;
    }

    template <class O, int kComponent> GPUSCAN_INLINE Held<O>& read_entry() const {
      return components<O>()[place_of<Spec, O>(kComponent, wide_entry) * (kIsShared<O> ? 1 : kLanes)];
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

  // What the loop's functions see: a block's lines, at position k of the tile.
  struct Lines : Lanes<Spec, kLanes> {
    const Block& block;
    const Index k;

    GPUSCAN_INLINE Lines(const Block& block, Index k) : block(block), k(k) {}

    template <class Visit> GPUSCAN_INLINE void for_each_line(Visit visit) const {
      this->for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { visit(At{block, k, lane, 0}); });
    }

    template <class Visit> GPUSCAN_INLINE void for_each_entry(Visit visit) const {
      this->for_entries([&](Index entry, Index lane) GPUSCAN_INLINE_LAMBDA { visit(At{block, k, lane, entry}); });
    }

    template <class O, int kComponent, class Values> GPUSCAN_INLINE void write_wide(const Values& values) const {
      for_each_entry([&](At at) GPUSCAN_INLINE_LAMBDA { at.template read_entry<O, kComponent>() = cast<Held<O>>(at[values]); });
    }
  };

  template <class O> GPUSCAN_INLINE Ahead ahead_of(int block) const {
    if constexpr (!kPrefetches<O>) return {};
    const Ahead& all = ahead[O::kIndex];
    return {all.first + block * kLanes * tensors.view.strides[O::kIndex].row * Index(sizeof(typename O::Type)), all.near, all.far};
  }

  GPUSCAN_INLINE Block block_at(int number) const {
    return {{buffers[Os::kIndex] + number * block_bytes<Os>(shape)...}, {ahead_of<Os>(number)...},
            {tensors.view.strides[Os::kIndex].position[0] * kComponents<typename Os::Type>...}};
  }

  // Positions `begin` to `end` of the tile that starts at `origin`.
  template <class O> GPUSCAN_INLINE Patch patch(int origin, int begin, int end) const {
    constexpr int kPer = kPositionsPerEntry<Spec, O>, kSize = sizeof(typename O::Type);
    const auto& stride = tensors.view.strides[O::kIndex];
    const Index row = O::kIndexing == Indexing::partial_sum ? first.row / Spec::kSummedLines : first.row;
    const GlobalAccessor<Spec> at{tensors, {first.batch, row, first.column}, segment.entry<Spec, O>(origin + begin)};
    return {reinterpret_cast<char*>(at.template address<O>()),
            buffers[O::kIndex] + begin / kPer * kHeldBytes<O> * kLanes,
            lines,
            (end - 1) / kPer - begin / kPer + 1,
            kComponents<typename O::Type>,
            stride.row * kSize,
            stride.position[0] * kSize,
            block_bytes<O>(shape)};
  }

  template <class O, bool kWanted> GPUSCAN_INLINE void transfer(int origin = 0, int begin = 0, int end = 1) {
    if constexpr (kWanted && kIsShared<O>) {
      buffers[O::kIndex] = patch<O>(origin, 0, 1).memory;
    } else if constexpr (kWanted && O::kIndexing == Indexing::partial_sum) {
      store_sums<Held<O>, Component<O>, kLanes, Spec::kSummedLines>(patch<O>(origin, begin, end));
    } else if constexpr (kWanted) {
      if (O::kIndexing == Indexing::own ? tensors.view.length > 0 : !kIsOutput<O> || segment.writes<Spec, O>())
        move<Unsigned<sizeof(Component<O>)>, kLanes, kIsOutput<O>>(patch<O>(origin, begin, end));
    }
  }

  // Positions `begin` to `end` of the tile, which lie between two checkpoints if there are any.
  GPUSCAN_INLINE void walk_chunk(const Block& block, States& state, Segment own, int origin, int begin, int end) const {
    auto place = [=](int k) GPUSCAN_INLINE_LAMBDA { return own.at(origin + k); };
    Loop::save(Lines(block, begin), state);

    typename Loop::template Replayed<Lanes<Spec, kLanes>> before[Spec::kReplays ? Spec::kInterval : 1];
    if constexpr (Spec::kReplays) {
      constexpr int kStep = Spec::kReverse ? 1 : -1;
      int k = Spec::kReverse ? begin : end - 1;
      Loop::restore(Lines(block, k), before[k - begin]);
      for (int left = end - begin - 1; left > 0; --left, k += kStep)
        Loop::replay(Lines(block, k), place(k), before[k - begin], before[k - begin + kStep]);
    }
    for (Index n = begin; n < end; ++n) {
      const Index k = Spec::kReverse ? begin + end - 1 - n : n;
      (prefetch<Os>(block, k), ...);
      Loop::step(Lines(block, k), place(k), state, before[Spec::kReplays ? k - begin : 0]);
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
    const Segment own = segment;  // a copy, which no store can change
    States state = states[number];
    if constexpr (Spec::kInterval == 0) {
      walk_chunk(block, state, own, origin, begin, end);
    } else {
      for_runs(begin, end, Spec::kInterval, [&](int start, int begin, int end) GPUSCAN_INLINE_LAMBDA {
        walk_chunk(block, state, own, origin, start + begin, start + end);
      });
    }
    states[number] = state;
  }

 public:
  // Of one line: for each position, and however many there are.
  static constexpr Index kMovingBytes = (1 + ... + (kMoves<Os> ? kHeldBytes<Os> / kPositionsPerEntry<Spec, Os> : 0));
  static constexpr Index kFixedBytes = sizeof(States) / kLanes + (0 + ... + kHeldBytes<Os>);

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
    for (int block = 0; block < blocks; ++block) Loop::start(Lines(block_at(block), 0), segment.at(0), states[block]);

    for_runs(segment.begin, segment.end, shape.positions, [&](int origin, int begin, int end) {
      (transfer<Os, kIsInput<Os> && kMoves<Os>>(origin, begin, end), ...);
      (look_ahead<Os>(origin), ...);
      for (int block = 0; block < blocks; ++block) walk_block(block, origin, begin, end);
      (transfer<Os, kIsOutput<Os> && kMoves<Os>>(origin, begin, end), ...);
    });

    for (int block = 0; block < blocks; ++block) Loop::finish(Lines(block_at(block), 0), segment.at(0), states[block]);
    (transfer<Os, kIsOutput<Os> && !kMoves<Os>>(), ...);
  }
};

}  // namespace gpuscan::cpu
