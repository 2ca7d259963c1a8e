// Where `offsets` fall in a tile. Segments and their bounds count in the direction of the scan.
#pragma once
#include "boxes.h"
#include "problem.h"

namespace gpuscan::cpu {

class Segments {
  const Problem& problem;
  const void* const offsets = problem.data_of(Role::offsets);
  const bool are_wide = offsets && problem.kernel.operands[problem.offsets].size == 8;
  Index expected_start = -1;
  uint8_t *const in_a_line, *const opens, *const closes;
  int* const numbers;

  // The first that ends after a position.
  Index search(Index position) const {
    Index low = 0, high = problem.segments;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (bound(middle + 1) > position) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  static const uint8_t* for_each_line(const Tile& tile, uint8_t* to, uint8_t* from) {
    if (tile.lines() == 1) return from;
    copy({reinterpret_cast<char*>(to), reinterpret_cast<char*>(from), 1,
          {{tile.columns, 1, 0}, {tile.positions, tile.columns, 1}, {tile.rows, tile.positions * tile.columns, 0}}});
    return to;
  }

  void number(Index start, Index end) {
    for (Index segment = first; segment <= last && segment < problem.segments; ++segment) {
      const int number = problem.kernel.reverses ? problem.segments - 1 - segment : segment;
      for (Index at = max(bound(segment), start), to = min(bound(segment + 1), end); at < to; ++at) numbers[at - start] = number;
    }
  }

 public:
  Index first = 0, last = 0;  // those from `first` up to `last` end in the tile

  static size_t bytes(const Kernel& kernel) {
    return Arena::room_for(kernel.tile_size + 1) + 2 * Arena::room_for(kernel.largest_tile) + Arena::room_for(kernel.tile_size * sizeof(int));
  }

  Segments(const Problem& problem, Arena& arena)
      : problem(problem),
        in_a_line(arena.take<uint8_t>(problem.kernel.tile_size + 1)),
        opens(arena.take<uint8_t>(problem.kernel.largest_tile)),
        closes(arena.take<uint8_t>(problem.kernel.largest_tile)),
        numbers(arena.take<int>(problem.kernel.tile_size)) {}

  // Where a segment begins.
  GPUSCAN_INLINE Index bound(Index segment) const {
    const Index n = problem.kernel.reverses ? problem.segments - segment : segment;
    const Index offset = are_wide ? static_cast<const int64_t*>(offsets)[n] : static_cast<const int32_t*>(offsets)[n];
    return problem.kernel.reverses ? problem.length - offset : offset;
  }

  void move_to(const Tile& tile, Frame& frame) {
    const Index start = tile.start, end = start + tile.positions;
    first = start == 0 ? 0 : start == expected_start ? last : search(start);
    expected_start = end;
    memset(in_a_line, 0, tile.positions + 1);
    in_a_line[0] = bound(first) == start;
    Index next = first;
    for (Index at; next < problem.segments && (at = bound(next + 1)) <= end; ++next) in_a_line[at - start] = 1;
    last = next;
    if (const Index at = bound(0) - start; at > 0 && at <= tile.positions) in_a_line[at] = 1;  // in reverse, after the tail
    if (problem.kernel.numbers_segments) number(start, end);
    frame.covered = problem.kernel.reverses ? problem.length - bound(0) : bound(problem.segments);
    frame.segment_numbers = numbers;
    frame.opens = for_each_line(tile, opens, in_a_line), frame.closes = for_each_line(tile, closes, in_a_line + 1);
  }
};

}  // namespace gpuscan::cpu
