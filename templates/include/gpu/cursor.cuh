// A cursor visits one operand's part of a chunk, in the order of the scan. Once inlined, k is a
// constant and `held` is registers.
#pragma once
#include "walk.cuh"

namespace gpuscan {

template <class Call> GPUSCAN_CONSTEXPR int in_memory(int k) {
  return Call::kReverse ? Call::Shape::kChunk - 1 - k : k;
}

// In a plane: by vectors where they lie along it.
template <class Call, class O, Layout = O::kLayout, Reach = O::kReach> struct Cursor {
  using T = typename O::Type;
  using P = Plane<Call, O>;
  static constexpr int kWidth = P::kAlong ? P::kVector : 1;
  static constexpr int kAhead = Call::kReverse ? -O::kShift : O::kShift;
  // Cut from a word, a flag or a bfloat16 takes one instruction, and otherwise up to four.
  static constexpr bool kByWords = P::kSize < 4 && 4 % P::kSize == 0 && kWidth * P::kSize >= 4 && !kSame<T, Half>;
  static constexpr int kAWord = kByWords ? 4 / P::kSize : 1;
  using Held = Vector<Either<kByWords, unsigned, T>, kWidth / kAWord>;
  T* first;
  Held held;
  Vector<T, kWidth> written;
  unsigned skew = 0, skew_step = 0;  // in bytes: of the first position in memory, and to the next
  // A shifted operand needs one element from beside the chunk, which may lie outside the tile.
  const T* beside = nullptr;
  T outside{};

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot) : first(staged<Call, O>(spot)) {
    const Window<Call, O> window(tile, tile.view().length);
    if constexpr (P::kKeepsSkew) {
      skew = window.skew(P::start_of_run(spot));
      skew_step = P::kPacked ? 0 : window.position_stride() * P::kSize;
    }
    if constexpr (O::kShift != 0) {
      const int edge = spot.position + (O::kShift > 0 ? P::kChunk - 1 : 0);
      if (unsigned(edge + O::kShift) < Call::Shape::kPositions)
        beside = window.in_plane({spot.row, edge + O::kShift, spot.column});
      else
        outside = tile.cell(spot.row, spot.column, window.origin + edge).template read<O>();
    }
  }

  // Skews repeat, so a few addresses serve the whole chunk.
  GPUSCAN_INLINE Held& vector(int k) const {
    char* const base = reinterpret_cast<char*>(first) + (skew + in_memory<Call>(k) % P::kIn16Bytes * skew_step) % 16;
    return *reinterpret_cast<Held*>(base + in_memory<Call>(k) / kWidth * kWidth * P::kWidth * P::kSize);
  }

  GPUSCAN_INLINE T read(int own) {
    const int k = own + kAhead;
    if (k < 0 || k == P::kChunk) return beside ? *beside : outside;
    if (k % kWidth == 0 || own == 0) held = vector(k);
    const int n = in_memory<Call>(k) % kWidth;
    if constexpr (kByWords) return bit_cast<T>(held.at[n / kAWord] >> n % kAWord * 8 * P::kSize);
    else return held.at[n];
  }

  GPUSCAN_INLINE void write(int k, T value) {
    written.at[in_memory<Call>(k) % kWidth] = value;
    if (k % kWidth == kWidth - 1) vector(k) = bit_cast<Held>(written);
  }
};

// How many of a chunk's elements the tensor has.
template <class Call> GPUSCAN_INLINE int elements_inside(const Tile<Call>& tile, Spot spot, Index length) {
  const int before = Call::kReverse ? Call::Shape::kPositions - Call::Shape::kChunk - spot.position : spot.position;
  return tile.holds(spot.row, spot.column) ? tile.positions_of(length) - before : 0;
}

// In a flat plane, where the next row begins as soon as this one ends.
template <class Call, class O> struct Cursor<Call, O, Layout::flat, Reach::own> {
  using T = typename O::Type;
  T* const first;
  const int stride, inside;

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot)
      : first(Window<Call, O>(tile, tile.view().length).in_plane(spot)),
        stride(tile.columns),
        inside(elements_inside(tile, spot, tile.view().length)) {}

  // In a scan another thread may be writing there.
  GPUSCAN_INLINE T read(int k) const { return Call::kReduce || k < inside ? first[in_memory<Call>(k) * stride] : T{}; }

  GPUSCAN_INLINE void write(int k, T value) const {
    if (k < inside) first[in_memory<Call>(k) * stride] = value;
  }
};

// In global memory. An input's loads all start at once, before the planes have arrived.
template <class Call, class O> struct Cursor<Call, O, Layout::direct, Reach::own> {
  using T = typename O::Type;
  static constexpr int kChunk = Call::Shape::kChunk;
  static constexpr bool kReads = O::kRole != Role::outputs;
  T* first;
  typename Call::Stride stride;
  int inside;
  T held[kReads ? kChunk : 1];

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot) {
    const Index length = kReads ? tile.view().length : tile.view().results.value;
    const int position = spot.position + in_memory<Call>(0);
    first = opaque(tile.cell(spot.row, spot.column, tile.origin(length) + position).template address<O>());
    stride = tile.view().strides[O::kIndex].position[0] * (Call::kReverse ? -1 : 1);
    inside = elements_inside(tile, spot, length);
    if constexpr (kReads) inside >= kChunk ? load<false>() : load<true>();
  }

  template <bool kPadded> GPUSCAN_INLINE void load() {
#pragma unroll
    for (int k = 0; k < kChunk; ++k) held[k] = !kPadded || k < inside ? first[Index(k) * stride] : T{};
  }

  GPUSCAN_INLINE T read(int k) const { return held[k]; }
  GPUSCAN_INLINE void write(int k, T value) const { store_if(k < inside, first + Index(k) * stride, value); }
};

template <class Call, class O, Reach kReach> struct Cursor<Call, O, Layout::per_line, kReach> {
  typename O::Type held;

  GPUSCAN_INLINE Cursor(const Tile<Call>& tile, Spot spot) {
    if constexpr (O::kRole != Role::outputs && O::kRole != Role::offsets)
      held = tile.cell(spot.row, spot.column).template read<O>();
  }

  GPUSCAN_INLINE auto read(int) const { return held; }
};

// Past the end of a line the entry asked for is meaningless, and with bad offsets there may be none.
template <class Call, class O> struct Table {
  const Index entries;
  const typename O::Type* table;
  const unsigned last;
  const typename Call::Stride stride;

  GPUSCAN_INLINE Table(const Tile<Call>& tile, Spot spot)
      : entries(O::kBySegment ? tile.view().segments : tile.view().length),
        table(entries > 0 ? tile.cell(spot.row, spot.column).template address<O>()
                          : tile.args.template in_scratch<typename O::Type>(0)),
        last(max(entries - 1, 0)),
        stride(tile.view().strides[O::kIndex].position[0]) {}

  GPUSCAN_INLINE auto look_up(unsigned entry) const { return opaque(table)[Index(int(min(entry, last))) * stride]; }
};

template <class Call, class O> struct Cursor<Call, O, Layout::per_line, Reach::segment> : Table<Call, O> {
  using Table<Call, O>::Table;
};

template <class Call, class O> struct Cursor<Call, O, Layout::per_line, Reach::position> : Table<Call, O> {
  using Table<Call, O>::Table;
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
    template <class O> GPUSCAN_INLINE auto look_up(int entry) const { return cursor<O>().look_up(entry); }

    template <class O> GPUSCAN_INLINE void write(typename O::Type x) const {
      if constexpr (O::kReach != Reach::last) cursor<O>().write(k, x);
      else if (all.is_real && k == all.last) all.line.template write<O>(x);
    }
  };

  GPUSCAN_INLINE At at(int k) { return {*this, k}; }
};

}  // namespace gpuscan
