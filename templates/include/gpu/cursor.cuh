// A cursor reads or writes one operand's elements of a thread's chunk. `k` counts them in the order of
// the scan. After inlining it is a constant, so `held` stays in registers.
#pragma once
#include "thread_copy.cuh"

namespace gpuscan {

template <class Spec> GPUSCAN_CONSTEXPR int in_memory(int k) {
  return Spec::kReverse ? Spec::Shape::kChunk - 1 - k : k;
}

// For an operand in shared memory. It moves whole vectors if the chunk is contiguous there.
template <class Spec, class O, Layout = O::kLayout, Indexing = O::kIndexing> struct Cursor {
  using T = typename O::Type;
  using S = SharedTile<Spec, O>;
  static constexpr int kWidth = S::kAlongPositions ? S::kVector : 1;
  static constexpr int kAhead = Spec::kReverse ? -O::kShift : O::kShift;
  // A bool or a bfloat16 takes one instruction to extract from a 32-bit word, and otherwise up to four.
  static constexpr bool kByWords = S::kSize < 4 && 4 % S::kSize == 0 && kWidth * S::kSize >= 4 && !kSame<T, Half>;
  static constexpr int kPerWord = kByWords ? 4 / S::kSize : 1;
  using Held = Vector<Either<kByWords, unsigned, T>, kWidth / kPerWord>;
  T* first;
  Held held;
  Vector<T, kWidth> written;
  unsigned misalignment = 0, misalignment_step = 0;  // in bytes: of the first position in memory, and to the next
  // A shifted operand needs one element from beside the chunk, which may lie outside the tile.
  const T* beside = nullptr;
  T outside{};

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord) : first(staged<Spec, O>(coord)) {
    const GlobalTile<Spec, O> global(tile, tile.view().length);
    if constexpr (S::kStaysUnaligned) {
      misalignment = global.misalignment(S::start_of_run(coord));
      misalignment_step = S::kPacked ? 0 : global.position_stride() * S::kSize;
    }
    if constexpr (O::kShift != 0) {
      const int edge = coord.position + (O::kShift > 0 ? S::kChunk - 1 : 0);
      if (unsigned(edge + O::kShift) < Spec::Shape::kPositions)
        beside = global.in_shared_tile({coord.row, edge + O::kShift, coord.column});
      else
        outside = tile.global_at(coord.row, coord.column, global.origin + edge).template read<O>();
    }
  }

  // Misalignments repeat, so a few addresses serve the whole chunk.
  GPUSCAN_INLINE Held& vector(int k) const {
    char* const base =
        reinterpret_cast<char*>(first) + (misalignment + in_memory<Spec>(k) % S::kPer16Bytes * misalignment_step) % 16;
    return *reinterpret_cast<Held*>(base + in_memory<Spec>(k) / kWidth * kWidth * S::kWidth * S::kSize);
  }

  GPUSCAN_INLINE T read(int own) {
    const int k = own + kAhead;
    if (k < 0 || k == S::kChunk) return beside ? *beside : outside;
    if (k % kWidth == 0 || own == 0) held = vector(k);
    const int n = in_memory<Spec>(k) % kWidth;
    if constexpr (kByWords) return bit_cast<T>(held.at[n / kPerWord] >> n % kPerWord * 8 * S::kSize);
    else return held.at[n];
  }

  GPUSCAN_INLINE void write(int k, T value) {
    written.at[in_memory<Spec>(k) % kWidth] = value;
    if (k % kWidth == kWidth - 1) vector(k) = bit_cast<Held>(written);
  }
};

// How many of a chunk's elements the tensor has.
template <class Spec> GPUSCAN_INLINE int elements_inside(const Tile<Spec>& tile, Coord coord, Index length) {
  const int before = Spec::kReverse ? Spec::Shape::kPositions - Spec::Shape::kChunk - coord.position : coord.position;
  return tile.holds(coord.row, coord.column) ? tile.positions_of(length) - before : 0;
}

// In a flat shared tile, where the next row begins as soon as this one ends.
template <class Spec, class O> struct Cursor<Spec, O, Layout::flat, Indexing::own> {
  using T = typename O::Type;
  T* const first;
  const int stride, inside;

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord)
      : first(GlobalTile<Spec, O>(tile, tile.view().length).in_shared_tile(coord)),
        stride(tile.columns),
        inside(elements_inside(tile, coord, tile.view().length)) {}

  // Except in a reduction, what follows the line's end is another thread's, which may be writing to it.
  GPUSCAN_INLINE T read(int k) const { return Spec::kReduce || k < inside ? first[in_memory<Spec>(k) * stride] : T{}; }

  GPUSCAN_INLINE void write(int k, T value) const {
    if (k < inside) first[in_memory<Spec>(k) * stride] = value;
  }
};

// In global memory. An input's loads all start at once, before the shared tiles have arrived.
template <class Spec, class O> struct Cursor<Spec, O, Layout::direct, Indexing::own> {
  using T = typename O::Type;
  static constexpr int kChunk = Spec::Shape::kChunk;
  static constexpr bool kReads = O::kRole != Role::outputs;
  T* first;
  typename Spec::Stride stride;
  int inside;
  T held[kReads ? kChunk : 1];

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord) {
    const Index length = kReads ? tile.view().length : tile.view().results.value;
    const int position = coord.position + in_memory<Spec>(0);
    first = opaque(tile.global_at(coord.row, coord.column, tile.origin(length) + position).template address<O>());
    stride = tile.view().strides[O::kIndex].position[0] * (Spec::kReverse ? -1 : 1);
    inside = elements_inside(tile, coord, length);
    if constexpr (kReads) inside >= kChunk ? load<false>() : load<true>();
  }

  template <bool kPadded> GPUSCAN_INLINE void load() {
#pragma unroll
    for (int k = 0; k < kChunk; ++k) held[k] = !kPadded || k < inside ? first[Index(k) * stride] : T{};
  }

  GPUSCAN_INLINE T read(int k) const { return held[k]; }
  GPUSCAN_INLINE void write(int k, T value) const { store_if(k < inside, first + Index(k) * stride, value); }
};

template <class Spec, class O, Indexing kIndexing> struct Cursor<Spec, O, Layout::per_line, kIndexing> {
  typename O::Type held;

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord) {
    if constexpr (O::kRole != Role::outputs && O::kRole != Role::offsets && O::kRole != Role::order)
      held = tile.global_at(coord.row, coord.column).template read<O>();
  }

  GPUSCAN_INLINE auto read(int) const { return held; }
};

// An output that keeps only a line's last result.
template <class Spec, class O> struct Cursor<Spec, O, Layout::per_line, Indexing::last> {
  typename O::Type* const address;

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord)
      : address(opaque(tile.global_at(coord.row, coord.column).template address<O>())) {}

  GPUSCAN_INLINE void write_if(bool is_last, typename O::Type value) const {
    if constexpr (sizeof value == alignment_of(sizeof value)) store_if(is_last, address, value);
    else if (is_last) *address = value;
  }
};

// An operand that is looked up by a segment's number. The number is clamped, since it is meaningless in
// the tail and past the end of a line, and without segments the table is empty.
template <class Spec, class O> struct Cursor<Spec, O, Layout::per_line, Indexing::segment> {
  typename O::Type* const table;
  const unsigned last;
  const typename Spec::Stride stride;

  GPUSCAN_INLINE Cursor(const Tile<Spec>& tile, Coord coord)
      : table(tile.view().segments > 0 ? tile.global_at(coord.row, coord.column).template address<O>()
                                       : tile.args.template in_scratch<typename O::Type>(0)),
        last(max(tile.view().segments - 1, 0)),
        stride(tile.view().strides[O::kIndex].position[0]) {}

  GPUSCAN_INLINE auto* address(unsigned entry) const { return opaque(table) + Index(int(min(entry, last))) * stride; }
  GPUSCAN_INLINE auto look_up(unsigned entry) const { return load_element<typename O::Type>(address(entry)); }
};

template <class Spec, class Operands> struct Cursors;

template <class Spec, class... Os> struct Cursors<Spec, List<Os...>> : Cursor<Spec, Os>... {
  const bool is_real;  // the tensor has this line
  int last;            // the k of the line's last element

  GPUSCAN_INLINE Cursors(const Tile<Spec>& tile, Coord coord, int last)
      : Cursor<Spec, Os>(tile, coord)..., is_real(tile.holds(coord.row, coord.column)), last(last) {}

  // The Accessor of one element. If k were a member of Cursors, they might be put in local memory.
  struct At {
    Cursors& all;
    const int k;

    template <class O> GPUSCAN_INLINE Cursor<Spec, O>& cursor() const { return all; }
    template <class O> GPUSCAN_INLINE auto read() const { return cursor<O>().read(k); }
    template <class O> GPUSCAN_INLINE auto look_up(int entry) const { return cursor<O>().look_up(entry); }

    template <class O> GPUSCAN_INLINE void write_entry(int entry, typename O::Type x) const {
      if (all.is_real) *cursor<O>().address(entry) = x;
    }
    template <class O> GPUSCAN_INLINE void write(typename O::Type x) const {
      if constexpr (O::kIndexing != Indexing::last) cursor<O>().write(k, x);
      else cursor<O>().write_if(all.is_real & (k == all.last), x);
    }
  };

  GPUSCAN_INLINE At at(int k) { return {*this, k}; }
};

}  // namespace gpuscan
