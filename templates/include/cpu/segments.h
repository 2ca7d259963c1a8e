// Where `offsets` fall in a tile. Segments and their bounds count in the direction of the scan.
#pragma once
#include "boxes.h"
#include "tile.h"

namespace gpuscan {

template <class Call> class Segments {
  static constexpr int kTile = Call::kOffsets ? Limits<Call>::kTile : 1;
  const Tensors<Call>& tensors;
  Index expected_start = -1;
  uint8_t in_a_line[kTile + 1];
  uint8_t flags[2][kTile];

  // The first that ends after a position.
  Index search(Index position) const {
    Index low = 0, high = tensors.view.segments;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (end_of(middle) > position) high = middle;
      else low = middle + 1;
    }
    return low;
  }

 public:
  Index first = 0, last = 0;  // those from `first` up to `last` end in the tile
  // For each element, whether a segment begins there, and whether one begins at the next position.
  const uint8_t *opens = nullptr, *closes = nullptr;

  explicit Segments(const Tensors<Call>& tensors) : tensors(tensors) {}

  Index end_of(Index segment) const {
    const View<Call>& view = tensors.view;
    return Call::kReverse ? view.length - tensors.offsets()[view.segments - 1 - segment] : tensors.offsets()[segment + 1];
  }

  GPUSCAN_OUTLINED void move_to(const Tile& tile) {
    const Index start = tile.start, end = start + tile.positions, segments = tensors.view.segments;
    first = start == 0 ? 0 : start == expected_start ? last : search(start);
    expected_start = end;
    memset(in_a_line, 0, tile.positions + 1);
    in_a_line[0] = first > 0 && end_of(first - 1) == start;
    Index next = first;
    for (Index at; next < segments && (at = end_of(next)) <= end; ++next) in_a_line[at - start] = 1;
    last = next;
    opens = for_each_line(tile, 0), closes = for_each_line(tile, 1);
  }

 private:
  const uint8_t* for_each_line(const Tile& tile, int shift) {
    if (tile.lines() == 1) return in_a_line + shift;
    copy_box<1, Call::kReverse>({reinterpret_cast<char*>(flags[shift]), reinterpret_cast<char*>(in_a_line + shift),
                                 {{tile.columns, 1, 0}, {tile.positions, tile.columns, 1},
                                  {tile.rows, tile.positions * tile.columns, 0}}});
    return flags[shift];
  }
};

}  // namespace gpuscan
