// One thread's work on tiles: fetch, total up the tree, hand prefixes down it, flush.
#pragma once
#include "planes.h"
#include "segments.h"
#include "stack.h"
#include "tiling.h"

namespace gpuscan::cpu {

class Worker {
  const Call& call;
  const Kernel& kernel = call.kernel;
  const Tiling& tiling;
  Planes planes;
  Segments segments;
  int* const places;  // of the states at the ends of segments
  Frame frame{call.length, call.segments, planes.planes};

  GPUSCAN_OUTLINED void finish(const Tile& tile, int results) {
    planes.fetch(tile, [](Role role) { return role == Role::outputs || role == Role::if_empty; });
    kernel.finish(frame, tile, results);
    planes.flush(tile);
  }

  // As many at a time as the tile has positions. The stack's first state is the identity.
  void finish_segments(const Tile& tile, int results, int spare) {
    for (Index first = segments.first; first < segments.last; first += tile.positions) {
      const int count = min(segments.last - first, tile.positions);
      int* place = places;
      for (int row = 0; row < tile.rows; ++row) {
        for (Index segment = first; segment < first + count; ++segment) {
          const Index end = segments.bound(segment + 1);
          const int at_end = results + (row * tile.positions + end - 1 - tile.start) * tile.columns;
          const int from = end == segments.bound(segment) ? kernel.areas.stack : at_end;
          for (int column = 0; column < tile.columns; ++column) *place++ = from + column;
        }
      }
      states.gather(spare, places, place - places);
      finish({tile.first, first, tile.rows, tile.columns, count}, spare);
    }
  }

  void scan(const Tile& tile, Stack& stack) {
    if (tile.positions == 1 && !kernel.is_exclusive && !kernel.reduces) {
      stack.push(kernel.areas.first, 1);
      return finish(tile, stack.prefix());
    }
    const int totals = kernel.sweep_up(frame, tile), row_size = tile.positions * tile.columns;
    states.copy(kernel.areas.other(totals), stack.prefix(), tile.lines());
    stack.push(totals, tile.positions);
    const int prefixes = kernel.sweep_down(frame, tile, kernel.areas.other(totals));
    if (kernel.is_exclusive) return finish(tile, prefixes);

    // The prefix through an element is the one in front of the next, unless it is a row's last.
    if (tile.rows == 1) states.copy(prefixes + row_size, stack.prefix(), tile.columns);
    else if (tile.positions == call.length) states.spread(prefixes + row_size, row_size, stack.prefix(), tile.rows, tile.columns);
    if (kernel.reduces) finish_segments(tile, prefixes + tile.columns, kernel.areas.other(prefixes));
    else finish(tile, prefixes + tile.columns);
  }

 public:
  States states;

  static size_t bytes(const Kernel& kernel) {
    return Planes::bytes(kernel) + Segments::bytes(kernel) + Arena::room_for(kernel.tile_size * sizeof(int)) +
           States::bytes(kernel);
  }

  Worker(const Call& call, const Tiling& tiling, Arena arena)
      : call(call),
        tiling(tiling),
        planes(call, tiling.whole, arena),
        segments(call, arena),
        places(arena.take<int>(kernel.tile_size)),
        states(kernel, frame, tiling.whole.size(), arena) {}

  // For the start of the tile's lines.
  GPUSCAN_OUTLINED Stack new_stack(const Tile& tile) {
    if (call.scans && !kernel.is_elementwise) states.fill_with_identity(kernel.areas.stack, tile.lines());
    if (kernel.start) {
      const Tile lines{tile.first, 0, tile.rows, tile.columns, 1};
      planes.fetch(lines, [](Role role) { return role == Role::initial; });
      kernel.start(frame, lines, kernel.areas.stack);
    }
    return {states, kernel.areas.stack, tile.lines(), call.scans};
  }

  // Takes so many tiles of one bundle, and returns the next. Unless it `scans`, it only totals them.
  // If their inputs are in the cache already, it can prefetch those of the tiles from `later` on.
  GPUSCAN_OUTLINED Tile take(Tile tile, Index count, Stack& stack, bool scans, Tile* later = nullptr) {
    for (Tile next; count > 0; --count, tile = next) {
      next = tiling.after(tile);
      planes.look_ahead_to(later ? *later : next, next);
      if (later) *later = tiling.after(*later);
      if (call.offsets >= 0) segments.move_to(tile, frame);
      planes.fetch(tile, [&](Role role) {
        return role < Role::offsets || role == Role::static_mask || (role == Role::initial && kernel.is_segmented);
      });
      if (kernel.is_elementwise) {
        finish(tile, 0);
        continue;
      }
      kernel.lift(frame, tile);
      if (scans) scan(tile, stack);
      else stack.push(kernel.sweep_up(frame, tile), tile.positions);
    }
    return tile;
  }

  // Of a reduction, once the stack has had all of the tile's lines.
  GPUSCAN_OUTLINED void finish_lines(const Tile& tile, Stack& stack) {
    const int totals = stack.folded();
    states.fill_with_identity(kernel.areas.first, tile.lines());
    states.combine(totals, kernel.areas.first, totals, tile.lines());
    finish({tile.first, 0, tile.rows, tile.columns, 1}, totals);
  }
};

}  // namespace gpuscan::cpu
