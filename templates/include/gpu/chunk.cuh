// Tree order within one thread, over its chunk of the staged planes.
#pragma once
#include "plane.cuh"
#include "warp.cuh"

namespace gpuscan {

// Visits a chunk of one plane in the order of the scan, by vectors where they lie along it.
// Once inlined, k is a constant and `held` is registers.
template <class Call, class O, Reach = O::kReach> struct Cursor {
  using T = typename O::Type;
  using P = Plane<Call, O>;
  static constexpr int kWidth = P::kStaged && !P::kAcross ? P::kVector : 1;
  static constexpr int kAhead = Call::kReverse ? -O::kShift : O::kShift;
  T* first;
  Vector<T, kWidth> held;
  // A shifted operand needs one element from beside the chunk, which may lie outside the tile.
  const T* beside = nullptr;
  T outside{};

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot) : first(staged<Call, O>(spot)) {
    if constexpr (O::kShift != 0) {
      const int edge = spot.position + (O::kShift > 0 ? P::kChunk - 1 : 0);
      if (unsigned(edge + O::kShift) < Call::Shape::kPositions)
        beside = staged<Call, O>({spot.row, edge + O::kShift, spot.column});
      else
        outside = tile.cell(spot.row, spot.column, tile.origin(tile.view().length) + edge).template read<O>();
    } else if constexpr (!P::kStaged && O::kRole != Role::outputs && O::kRole != Role::offsets) {
      held.at[0] = tile.cell(spot.row, spot.column).template read<O>();
    }
  }

  static GPUSCAN_CONSTEXPR int in_memory(int k) { return Call::kReverse ? P::kChunk - 1 - k : k; }

  GPUSCAN_INLINE Vector<T, kWidth>& vector(int k) const {
    return *reinterpret_cast<Vector<T, kWidth>*>(first + in_memory(k) / kWidth * kWidth * P::kWidth);
  }

  GPUSCAN_INLINE T read(int own) {
    const int k = own + kAhead;
    if (k < 0 || k == P::kChunk) return beside ? *beside : outside;
    if (P::kStaged && (k % kWidth == 0 || own == 0)) held = vector(k);
    return held.at[in_memory(k) % kWidth];
  }

  GPUSCAN_INLINE void write(int k, T value) {
    held.at[in_memory(k) % kWidth] = value;
    if (k % kWidth == kWidth - 1) vector(k) = held;
  }
};

// Past the end of a line a segment's number is meaningless, and with bad offsets there may be none.
template <class Call, class O> struct Cursor<Call, O, Reach::segment> {
  const typename O::Type* table;
  const unsigned last;
  const typename Call::Stride stride;

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot)
      : table(tile.view().segments > 0 ? tile.cell(spot.row, spot.column).template address<O>()
                                       : tile.args.template in_scratch<typename O::Type>(0)),
        last(max(tile.view().segments - 1, 0)),
        stride(tile.view().strides[O::kIndex].position[0]) {}

  GPUSCAN_INLINE auto look_up(unsigned segment) const { return opaque(table)[Index(int(min(segment, last))) * stride]; }
};

template <class Call, class Operands> struct Cursors;

template <class Call, class... Os> struct Cursors<Call, List<Os...>> : Cursor<Call, Os>... {
  const Cell<Call> line;
  const bool is_real;  // the tensor has this line
  const int last;      // the k of the line's last element

  GPUSCAN_INLINE Cursors(const Tile<Call>& tile, Spot spot, int last)
      : Cursor<Call, Os>(tile, spot)..., line(tile.cell(spot.row, spot.column)),
        is_real(tile.holds(spot.row, spot.column)), last(last) {}

  // The Place of one element. Were k a member of Cursors, they might not stay in registers.
  struct At {
    Cursors& all;
    const int k;

    template <class O> GPUSCAN_INLINE Cursor<Call, O>& cursor() const { return all; }
    template <class O> GPUSCAN_INLINE auto read() const { return cursor<O>().read(k); }
    template <class O> GPUSCAN_INLINE auto look_up(int segment) const { return cursor<O>().look_up(segment); }

    template <class O> GPUSCAN_INLINE void write(typename O::Type x) const {
      if constexpr (O::kReach != Reach::last) cursor<O>().write(k, x);
      else if (all.is_real && k == all.last) all.line.template write<O>(x);
    }
  };

  GPUSCAN_INLINE At at(int k) { return {*this, k}; }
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
  bool ends_at_offset = false;

  GPUSCAN_INLINE Chunk(const Tile<Call>& tile, unsigned n)
      : row(n / Shape::kColumns / Shape::kChunksPerLine),
        number(n / Shape::kColumns % Shape::kChunksPerLine),
        column(n % Shape::kColumns),
        start(tile.start() + number * kLength),
        length(tile.view().length),
        inside(tile.positions_of(length) - number * kLength),
        cursors(tile, {row, (Call::kReverse ? Shape::kChunksPerLine - 1 - number : number) * kLength, column},
                max(min(length - 1 - start, kLength), -1)),
        initial(E::initial(cursors.at(0))) {
    if constexpr (Call::kOffsets) {
      const unsigned* flags = tile.args.template in_scratch<unsigned>(tile.args.flags_at);
#pragma unroll
      for (int word = 0; word * 32 < kLength; ++word)
        at_offset[word] = flags[start / 32 + word] >> start % 32;
      ends_at_offset = flags[(start + kLength) / 32] >> (start + kLength) % 32 & 1;
    }
  }

  // A packed plane has no room for columns that the tensor lacks.
  GPUSCAN_INLINE bool exists() const { return Shape::kPacked == 0 || column < Shape::kPacked; }

  GPUSCAN_INLINE bool is_first(int k) const { return k == 0 && start == 0; }
  GPUSCAN_INLINE bool is_at_offset(int k) const { return k == kLength ? ends_at_offset : at_offset[k / 32] >> k % 32 & 1; }

  GPUSCAN_INLINE Position position(int k) const {
    const Index index = Call::kReverse ? length - 1 - start - k : start + k;
    return E::position(index, is_first(k) | is_at_offset(k), (k == cursors.last) | is_at_offset(k + 1));
  }

  GPUSCAN_INLINE State element(int k) {
    return E::load(cursors.at(k), position(k), is_first(k), is_at_offset(k), initial);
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
      if (Call::kExclusive) E::store(cursors.at(first), E::before(prefix, state, initial), position(first));
      return state;
    } else {
      const State left = scan<kCount / 2>(prefix, first);
      const State middle = E::combine(prefix, left);
      store_inclusive(middle, first + kCount / 2 - 1);
      return E::combine(left, scan<kCount / 2>(middle, first + kCount / 2));
    }
  }

  GPUSCAN_INLINE void store_inclusive(State prefix, int k = kLength - 1) {
    if (!Call::kExclusive) E::store(cursors.at(k), prefix.value, position(k));
  }
};

}  // namespace gpuscan
