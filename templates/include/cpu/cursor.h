// All that a loop over a tile's elements reads, as a local value that stays in registers.
#pragma once
#include "planes.h"
#include "segments.h"

namespace gpuscan {

template <class Call, class = typename Call::Operands> class Cursor;

template <class Call, class... Os> class Cursor<Call, List<Os...>> {
  using E = Elements<Call>;
  using Count = typename Call::Count;
  const Tensors<Call>& tensors;
  const Tile tile;
  const Numbering numbering{tile};
  const int inside;                   // how many of the tile's positions the lines have
  const int opening, closing;         // which of them are the lines' ends, if any
  const Count origin;                 // the index in memory of the first
  const uint8_t *const opens, *const closes;
  char* const pointers[sizeof...(Os)];

 public:
  GPUSCAN_INLINE Cursor(const Tensors<Call>& tensors, const Tile& tile, const Planes<Call>& planes,
                        const Segments<Call>& segments)
      : tensors(tensors),
        tile(tile),
        inside(tile.positions_of(tensors.view.length)),
        opening(tile.start == 0 ? 0 : -1),
        closing(min(tensors.view.length - 1 - tile.start, tile.positions)),
        origin(Call::kReverse ? tensors.view.length - 1 - tile.start : tile.start),
        opens(segments.opens),
        closes(segments.closes),
        pointers{planes.pointers[Os::kIndex]...} {}

  // The Place of one element.
  struct At {
    const Cursor& all;
    const unsigned n;

    template <class O> GPUSCAN_INLINE auto& element() const {
      return reinterpret_cast<typename O::Type*>(all.pointers[O::kIndex])[n];
    }

    template <class O> GPUSCAN_INLINE typename O::Type read() const { return element<O>(); }
    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const { element<O>() = value; }

    // Past the end of a line a segment's number is meaningless.
    template <class O> GPUSCAN_INLINE typename O::Type look_up(Index segment) const {
      const LineIndex first = all.tile.first;
      const LineIndex line{first.batch, first.row + all.numbering.row(n), first.column + all.numbering.column(n)};
      return *Cell<Call>{all.tensors, line, min(max(segment, 0), all.tensors.view.segments - 1)}.template address<O>();
    }
  };

  GPUSCAN_INLINE At at(unsigned n) const { return {*this, n}; }
  GPUSCAN_INLINE bool is_inside(unsigned n) const { return numbering.position(n) < inside; }
  GPUSCAN_INLINE bool is_first(unsigned n) const { return numbering.position(n) == opening; }
  GPUSCAN_INLINE bool is_at_offset(unsigned n) const { return Call::kOffsets && opens[n]; }

  GPUSCAN_INLINE Position position(unsigned n) const {
    const int k = numbering.position(n);
    return E::position(Count(Call::kReverse ? origin - k : origin + k), is_first(n) | is_at_offset(n),
                       (k == closing) | (Call::kOffsets && closes[n]));
  }

  GPUSCAN_INLINE auto initial(unsigned n) const {
    if constexpr (Call::kSegmented) return E::initial(at(n));
    else return E::identity().value;  // nothing reads it
  }

  GPUSCAN_INLINE StateOf<Call> element(unsigned n) const {
    return E::load(at(n), position(n), is_first(n), is_at_offset(n), initial(n));
  }
};

}  // namespace gpuscan
