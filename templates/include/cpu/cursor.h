// All that a loop over a tile's elements reads, as a local value that stays in registers.
#pragma once
#include "../elements.h"
#include "loops.h"

namespace gpuscan::cpu {

template <class Spec, class = typename Spec::Operands> class Cursor;

template <class Spec, class... Os> class Cursor<Spec, List<Os...>> {
  using E = Elements<Spec>;
  using Count = typename Spec::Count;
  const TileBuffer* const buffers;
  char* const data[sizeof...(Os)];
  const Index pitch[sizeof...(Os)];
  const uint8_t *const opens, *const closes;
  const int* const segment_numbers;
  const unsigned* const order;
  const Index length, last_segment, last_position;
  const unsigned columns, reciprocal_bits, reciprocal, position_bits;
  const int inside;            // how many of the tile's positions the lines have
  const int opening, closing;  // which of them are the lines' ends, if any
  const Count covered;
  const Count origin;          // the first one's index in memory

 public:
  GPUSCAN_INLINE Cursor(const Frame& frame, const Tile& tile)
      : buffers(frame.buffers),
        data{buffers[Os::kIndex].data...},
        pitch{buffers[Os::kIndex].pitch...},
        opens(frame.opens),
        closes(frame.closes),
        segment_numbers(frame.segment_numbers),
        order(frame.order),
        length(frame.length),
        last_segment(max(frame.segments - 1, 0)),
        last_position(max(frame.length - 1, 0)),
        columns(tile.columns),
        reciprocal_bits(31 - bits_of(tile.rows * tile.positions)),
        reciprocal(((1u << reciprocal_bits) - 1) / columns + 1),
        position_bits(bits_of(tile.positions - 1)),
        inside(tile.positions_of(frame.length)),
        opening(tile.start == 0 ? 0 : -1),
        closing(min(frame.length - 1 - tile.start, tile.positions)),
        covered(frame.covered),
        origin(Spec::kReverse ? frame.length - 1 - tile.start : tile.start) {}

  // The Accessor of one element.
  struct At {
    const Cursor& all;
    const unsigned row_and_position;  // numbered through the tile
    const Index pitches, elements;    // its address is data + pitches * pitch + elements * size

    GPUSCAN_INLINE Index index() const { return pitches * all.columns + elements; }  // in the tile
    GPUSCAN_INLINE int position() const { return row_and_position & ((1u << all.position_bits) - 1); }

    template <class O> GPUSCAN_INLINE auto* buffer(Index pitch_count = 0) const {
      return reinterpret_cast<typename O::Type*>(all.data[O::kIndex] + pitch_count * all.pitch[O::kIndex]);
    }
    template <class O> GPUSCAN_INLINE typename O::Type read() const { return buffer<O>(pitches)[elements]; }
    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const { buffer<O>(pitches)[elements] = value; }

    // Past the end of a line the entry asked for is meaningless.
    template <class O> GPUSCAN_INLINE typename O::Type& look_up(Index entry) const {
      const TileBuffer& strides = all.buffers[O::kIndex];
      const unsigned row = row_and_position >> all.position_bits, column = index() - row_and_position * all.columns;
      return buffer<O>()[row * strides.row + column * strides.column + min(max(entry, 0), all.last_segment) * strides.position];
    }
    template <class O> GPUSCAN_INLINE void write_entry(Index entry, typename O::Type value) const { look_up<O>(entry) = value; }
  };

  // It divides in a form that vectorises, which is exact in tiles of up to 2^15 elements.
  GPUSCAN_INLINE At at(unsigned n) const { return {*this, n * reciprocal >> reciprocal_bits, 0, n}; }
  // Leaves need no division.
  GPUSCAN_INLINE At in_only_column(unsigned n) const { return {*this, n, 0, n}; }
  GPUSCAN_INLINE At in_column(Index row_and_position, Index column) const {
    return {*this, unsigned(row_and_position), row_and_position, column};
  }

  GPUSCAN_INLINE bool is_inside(const At& at) const { return at.position() < inside; }

  template <class Accessor> GPUSCAN_INLINE StateOf<Spec> element(const Accessor& at) const {
    return E::load(at, position(at), is_first(at), is_at_offset(at), initial(at));
  }

  // For a reduction's leaves. What pads a line in its tile must not reach the line's total.
  template <bool kIsPadded, class Accessor> GPUSCAN_INLINE StateOf<Spec> element_or_identity(const Accessor& at) const {
    if constexpr (kIsPadded) return E::or_identity(is_inside(at), element(at));
    else return element(at);
  }

  // Writes an element's results, from its prefix or its line's total.
  template <class Accessor> GPUSCAN_INLINE void finish(const Accessor& at, StateOf<Spec> state) const {
    if constexpr (Spec::kExclusive) state.value = E::before(state, element(at), initial(at));
    E::store(at, state.value, Spec::kReduce ? Position{length} : position(at));
  }

 private:
  GPUSCAN_INLINE bool is_first(const At& at) const { return at.position() == opening; }
  GPUSCAN_INLINE bool is_at_offset(const At& at) const { return Spec::kOffsets && opens[at.index()]; }

  GPUSCAN_INLINE Position position(const At& at) const {
    const int k = at.position();
    const Ends of_line{is_first(at), k == closing};
    const Ends of_segment{bool(of_line.opens | is_at_offset(at)), bool(of_line.closes | (Spec::kOffsets && closes[at.index()]))};
    const int segment = Spec::kNumbersSegments ? segment_numbers[k] : 0;
    const Count index = Spec::kReverse ? origin - k : origin + k;
    const Count in_memory = Spec::kOrder ? order[min(unsigned(index), unsigned(last_position))] : index;
    return E::position(in_memory, of_line, of_segment, segment, Spec::kOffsets && index >= covered);
  }

  // Only segments need it within a line.
  template <class Accessor> GPUSCAN_INLINE auto initial(const Accessor& at) const {
    if constexpr (Spec::kSegmented) return E::initial(at);
    else return E::identity().value;
  }
};

struct ElementSizes {
  int smallest = 8, largest = 0;
};

// Of the operands that a lift or a scan's finish moves for each element.
template <class Spec, class... Os> constexpr ElementSizes element_sizes(List<Os...>) {
  ElementSizes found;
  auto include = [&](int size) { found = {min(found.smallest, size), max(found.largest, size)}; };
  ((Os::kStaged && (Os::kRole != Role::outputs || kScans<Spec>) ? include(sizeof(typename Os::Type)) : void()), ...);
  return found;
}

template <class Spec> constexpr ElementSizes kElementSizes = element_sizes<Spec>(typename Spec::Operands{});

}  // namespace gpuscan::cpu
