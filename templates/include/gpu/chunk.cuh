// Tree order within one thread, over its chunk of the staged planes.
#pragma once
#include "plane.cuh"
#include "warp.cuh"

namespace gpuscan {

// Visits a chunk of one plane in the order of the scan, by vectors where they lie along it.
// Once inlined, k is a constant and `held` is registers.
template <class Call, class O> struct Cursor {
  using T = typename O::Type;
  using P = Plane<Call, O>;
  static constexpr int kWidth = P::kStaged && !P::kAcross ? P::kVector : 1;
  T* first;
  Vector<T, kWidth> held;

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot) : first(staged<Call, O>(spot)) {
    if constexpr (!P::kStaged && O::kRole != Role::outputs && O::kRole != Role::offsets)
      held.at[0] = tile.cell(spot.row, spot.column).template read<O>();
  }

  static GPUSCAN_CONSTEXPR int in_memory(int k) { return Call::kReverse ? P::kChunk - 1 - k : k; }

  GPUSCAN_INLINE Vector<T, kWidth>& vector(int k) const {
    return *reinterpret_cast<Vector<T, kWidth>*>(first + in_memory(k) / kWidth * kWidth * P::kWidth);
  }

  GPUSCAN_INLINE T read(int k) {
    if (P::kStaged && k % kWidth == 0) held = vector(k);
    return held.at[in_memory(k) % kWidth];
  }

  GPUSCAN_INLINE void write(int k, T value) {
    held.at[in_memory(k) % kWidth] = value;
    if (k % kWidth == kWidth - 1) vector(k) = held;
  }
};

template <class Call, class Operands> struct Cursors;

template <class Call, class... Os> struct Cursors<Call, List<Os...>> : Cursor<Call, Os>... {
  int k;

  GPUSCAN_INLINE Cursors(const Tile<Call>& tile, Spot spot) : Cursor<Call, Os>(tile, spot)... {}

  GPUSCAN_INLINE Cursors& at(int position) { return k = position, *this; }
  template <class O> GPUSCAN_INLINE auto read() { return Cursor<Call, O>::read(k); }
  template <class O> GPUSCAN_INLINE void write(typename O::Type x) { Cursor<Call, O>::write(k, x); }
};

template <class Call> struct Chunk {
  using Shape = typename Call::Shape;
  using E = Elements<Call>;
  using State = StateOf<Call>;
  static constexpr int kLength = Shape::kChunk;

  const int row, number, column;  // number: which chunk of its line in the tile
  const Index start;              // its first position, in the direction of the scan
  const Index length;             // of the line
  const int inside;               // how many of its positions the line has
  Cursors<Call, typename Call::Operands> cursors;
  const typename E::Value initial;
  unsigned at_offset[(kLength + 31) / 32] = {};

  GPUSCAN_INLINE Chunk(const Tile<Call>& tile, unsigned n)
      : row(n / Shape::kColumns / Shape::kChunksPerLine),
        number(n / Shape::kColumns % Shape::kChunksPerLine),
        column(n % Shape::kColumns),
        start(tile.start() + number * kLength),
        length(tile.view().length),
        inside(tile.positions_of(length) - number * kLength),
        cursors(tile, {row, (Call::kReverse ? Shape::kChunksPerLine - 1 - number : number) * kLength, column}),
        initial(E::initial(cursors)) {
    if constexpr (Call::kOffsets) {
      const unsigned* flags = tile.args.template in_scratch<unsigned>(tile.args.flags_at);
#pragma unroll
      for (int word = 0; word * 32 < kLength; ++word)
        at_offset[word] = flags[start / 32 + word] >> start % 32;
    }
  }

  // A packed plane has no room for columns that the tensor lacks.
  GPUSCAN_INLINE bool exists() const { return Shape::kPacked == 0 || column < Shape::kPacked; }

  GPUSCAN_INLINE State element(int k) {
    const Index index = Call::kReverse ? length - 1 - start - k : start + k;
    return E::load(cursors.at(k), index, k == 0 && start == 0, at_offset[k / 32] >> k % 32 & 1, initial);
  }

  template <int kCount, bool kPadded> GPUSCAN_INLINE State node(int first) {
    if constexpr (kCount == 1) {
      const State state = element(first);
      return kPadded && first >= inside ? E::identity() : state;
    } else {
      const State left = node<kCount / 2, kPadded>(first);
      return E::combine(left, node<kCount / 2, kPadded>(first + kCount / 2));
    }
  }

  // In a scan, whatever lies past the end of the line reaches no result.
  GPUSCAN_INLINE State total() {
    return Call::kScans || inside >= kLength ? node<kLength, false>(0) : node<kLength, true>(0);
  }

  // Stores all results but the last inclusive one, which belongs to a node further up the tree.
  template <int kCount = kLength> GPUSCAN_INLINE State scan(State prefix, int first = 0) {
    if constexpr (kCount == 1) {
      const State state = element(first);
      if (Call::kExclusive) E::store(cursors.at(first), E::before(prefix, state, initial));
      return state;
    } else {
      const State left = scan<kCount / 2>(prefix, first);
      const State middle = E::combine(prefix, left);
      store_inclusive(middle, first + kCount / 2 - 1);
      return E::combine(left, scan<kCount / 2>(middle, first + kCount / 2));
    }
  }

  GPUSCAN_INLINE void store_inclusive(State prefix, int k = kLength - 1) {
    if (!Call::kExclusive) E::store(cursors.at(k), prefix.value);
  }
};

}  // namespace gpuscan
