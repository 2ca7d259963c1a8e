// All that a loop over a tile's elements reads, as a local value that stays in registers.
#pragma once
#include "../elements.h"
#include "interface.h"

namespace gpuscan::cpu {

template <class Spec, class = typename Spec::Operands> class Cursor;

template <class Spec, class... Os> class Cursor<Spec, List<Os...>> {
  using E = Elements<Spec>;
  using Count = typename Spec::Count;
  const TileBuffer* const buffers;
  char* const data[sizeof...(Os)];
  const uint8_t *const opens, *const closes;
  const int* const segment_numbers;
  const unsigned* const order;
  const Index length, last_segment, last_position;
  const unsigned columns, reciprocal, position_bits;
  const int inside;            // how many of the tile's positions the lines have
  const int opening, closing;  // which of them are the lines' ends, if any
  const Count covered;
  const Count origin;          // the first one's index in memory

  // A division, in a form that vectorises. It is exact while elements x columns <= 2^21.
  GPUSCAN_INLINE unsigned row_and_position(unsigned n) const { return n * reciprocal >> 21; }
  GPUSCAN_INLINE int position_in_tile(unsigned n) const { return row_and_position(n) & ((1u << position_bits) - 1); }

 public:
  GPUSCAN_INLINE Cursor(const Frame& frame, const Tile& tile)
      : buffers(frame.buffers),
        data{buffers[Os::kIndex].data...},
        opens(frame.opens),
        closes(frame.closes),
        segment_numbers(frame.segment_numbers),
        order(frame.order),
        length(frame.length),
        last_segment(max(frame.segments - 1, 0)),
        last_position(max(frame.length - 1, 0)),
        columns(tile.columns),
        reciprocal(((1u << 21) - 1) / columns + 1),
        position_bits(bits_of(tile.positions - 1)),
        inside(tile.positions_of(frame.length)),
        opening(tile.start == 0 ? 0 : -1),
        closing(min(frame.length - 1 - tile.start, tile.positions)),
        covered(frame.covered),
        origin(Spec::kReverse ? frame.length - 1 - tile.start : tile.start) {}

  // The Accessor of one element.
  struct At {
    const Cursor& all;
    const unsigned n;

    template <class O> GPUSCAN_INLINE auto* elements() const { return reinterpret_cast<typename O::Type*>(all.data[O::kIndex]); }
    template <class O> GPUSCAN_INLINE typename O::Type read() const { return elements<O>()[n]; }
    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const { elements<O>()[n] = value; }

    // Past the end of a line the entry asked for is meaningless.
    template <class O> GPUSCAN_INLINE typename O::Type& look_up(Index entry) const {
      const TileBuffer& buffer = all.buffers[O::kIndex];
      const unsigned place = all.row_and_position(n), row = place >> all.position_bits, column = n - place * all.columns;
      return elements<O>()[row * buffer.row + column * buffer.column + min(max(entry, 0), all.last_segment) * buffer.position];
    }
    template <class O> GPUSCAN_INLINE void write_entry(Index entry, typename O::Type value) const { look_up<O>(entry) = value; }
  };

  GPUSCAN_INLINE At at(unsigned n) const { return {*this, n}; }
  GPUSCAN_INLINE bool is_inside(unsigned n) const { return position_in_tile(n) < inside; }
  GPUSCAN_INLINE bool is_first(unsigned n) const { return position_in_tile(n) == opening; }
  GPUSCAN_INLINE bool is_at_offset(unsigned n) const { return Spec::kOffsets && opens[n]; }

  GPUSCAN_INLINE Position position(unsigned n) const {
    const int k = position_in_tile(n);
    const Ends of_line{is_first(n), k == closing};
    const Ends of_segment{bool(of_line.opens | is_at_offset(n)), bool(of_line.closes | (Spec::kOffsets && closes[n]))};
    const int segment = Spec::kNumbersSegments ? segment_numbers[k] : 0;
    const Count index = Spec::kReverse ? origin - k : origin + k;
    const Count in_memory = Spec::kOrder ? order[min(unsigned(index), unsigned(last_position))] : index;
    return E::position(in_memory, of_line, of_segment, segment, Spec::kOffsets && index >= covered);
  }

  // Only segments need it within a line.
  GPUSCAN_INLINE auto initial(unsigned n) const {
    if constexpr (Spec::kSegmented) return E::initial(at(n));
    else return E::identity().value;
  }

  GPUSCAN_INLINE StateOf<Spec> element(unsigned n) const {
    return E::load(at(n), position(n), is_first(n), is_at_offset(n), initial(n));
  }

  // Writes an element's results, from its prefix or its line's total.
  GPUSCAN_INLINE void finish(unsigned n, StateOf<Spec> state) const {
    if constexpr (Spec::kExclusive) state.value = E::before(state, element(n), initial(n));
    E::store(at(n), state.value, Spec::kReduce ? Position{length} : position(n));
  }
};

}  // namespace gpuscan::cpu
