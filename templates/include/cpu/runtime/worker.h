// One thread's work on tiles: load, total up the tree, hand prefixes down it, store.
#pragma once
#include "buffers.h"
#include "segments.h"
#include "stack.h"
#include "tiling.h"

namespace gpuscan::cpu {

class Worker {
  const Problem& problem;
  const Kernel& kernel = problem.kernel;
  const Tiling& tiling;
  TileBuffers buffers;
  Segments segments;
  int* const places;  // of the states at the ends of segments
  Frame frame{problem.length, problem.segments, buffers.buffers, nullptr, nullptr, nullptr, nullptr, 0, problem.order};

  static bool is_for_finish(Role role) { return role == Role::outputs || role == Role::scalars; }

  GPUSCAN_OUTLINED void finish(const Tile& tile, int results) {
    buffers.load(tile, is_for_finish);
    kernel.finish(frame, tile, results);
    buffers.store(tile);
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

  GPUSCAN_OUTLINED void load(const Tile& tile) {
    if (problem.offsets >= 0) segments.move_to(tile, frame);
    buffers.load(tile, [&](Role role) {
      return role < Role::offsets || role == Role::static_mask || (role == Role::initial && kernel.is_segmented);
    });
  }

  // What is left of a tile's tree for the sweeps. With leaves, it has a position for each leaf, and its
  // left nodes are stored after those below the leaves.
  struct UpperTree {
    const Leaves* leaves;
    Tile tile;
    int left_totals;
  };

  GPUSCAN_INLINE UpperTree upper_tree(const Tile& tile, int left_totals) const {
    const Leaves* const leaves = problem.leaves_of(tile);
    Tile upper = tile;
    if (leaves) upper.positions >>= bits_of(leaves->positions - 1);
    return {leaves, upper, left_totals + tile.size() - upper.size()};
  }

  // Returns where the totals of the tile's lines are.
  int total(const Tile& tile, int left_totals) {
    const UpperTree upper = upper_tree(tile, left_totals);
    if (!upper.leaves) kernel.lift(frame, tile);
    else if (tile.start + tile.positions > problem.length) upper.leaves->lift_padded(frame, tile, left_totals);
    else upper.leaves->lift(frame, tile, left_totals);
    return kernel.sweep_up(frame, upper.tile, upper.left_totals);
  }

  // A node's inclusive prefix is the next node's exclusive one, unless it is a row's last.
  int inclusive_prefixes(const Tile& tile, const UpperTree& upper, int exclusive, const Stack& stack) {
    const int last = (upper.tile.positions - 1) * tile.columns;
    if (upper.leaves && last == 0) return stack.prefix();
    int inclusive = exclusive + tile.columns;
    if (tile.rows == 1) {
      states.copy(inclusive + last, stack.prefix(), tile.columns);
    } else if (tile.positions == problem.length) {
      if (upper.leaves) {  // leaves also need the exclusive prefixes that this would overwrite
        states.copy(kernel.areas.other(exclusive), inclusive, upper.tile.size());
        inclusive = kernel.areas.other(exclusive);
      }
      states.spread(inclusive + last, last + tile.columns, stack.prefix(), tile.rows, tile.columns);
    }
    return inclusive;
  }

  GPUSCAN_OUTLINED void scan(const Tile& tile, int totals, int left_totals, Stack& stack) {
    if (tile.positions == 1 && !kernel.is_exclusive && !kernel.reduces) {
      stack.push(totals, 1);
      return finish(tile, stack.prefix());
    }
    states.copy(kernel.areas.other(totals), stack.prefix(), tile.lines());
    stack.push(totals, tile.positions);
    const UpperTree upper = upper_tree(tile, left_totals);
    const int exclusive = kernel.sweep_down(frame, upper.tile, upper.left_totals, kernel.areas.other(totals));
    const int results = kernel.is_exclusive ? exclusive : inclusive_prefixes(tile, upper, exclusive, stack);
    if (kernel.reduces) return finish_segments(tile, results, kernel.areas.other(exclusive));
    if (!upper.leaves) return finish(tile, results);
    buffers.load(tile, is_for_finish);
    upper.leaves->finish(frame, tile, left_totals, {exclusive, results});
    buffers.store(tile);
  }

 public:
  States states;

  static size_t bytes(const Kernel& kernel) {
    return TileBuffers::bytes(kernel) + Segments::bytes(kernel) + Arena::room_for(kernel.tile_size * sizeof(int)) +
           States::bytes(kernel);
  }

  Worker(const Problem& problem, const Tiling& tiling, Arena arena)
      : problem(problem),
        tiling(tiling),
        buffers(problem, tiling.whole, arena),
        segments(problem, arena),
        places(arena.take<int>(kernel.tile_size)),
        states(kernel, frame, arena) {}

  // For the start of the tile's lines.
  GPUSCAN_OUTLINED Stack new_stack(const Tile& tile) {
    if (problem.scans && !kernel.is_elementwise) states.fill_with_identity(kernel.areas.stack, tile.lines());
    if (kernel.start) {
      const Tile lines{tile.first, 0, tile.rows, tile.columns, 1};
      buffers.load(lines, [](Role role) { return role == Role::initial; });
      kernel.start(frame, lines, kernel.areas.stack);
    }
    return {states, kernel.areas.stack, tile.lines(), problem.scans};
  }

  // Scans or totals so many positions of one bundle, and returns the next tile.
  GPUSCAN_OUTLINED Tile take(Tile tile, Index positions, Stack& stack) {
    for (Tile next; positions > 0; positions -= tile.positions, tile = next) {
      next = tiling.after(tile);
      // A small tile is done before memory could deliver the next, so prefetch two tiles ahead.
      const Tile ahead = 2 * tiling.whole.size() > kernel.tile_size ? next : tiling.after(next);
      buffers.look_ahead_to(ahead, ahead);
      load(tile);
      if (kernel.is_elementwise) finish(tile, 0);
      else if (problem.scans) scan(tile, total(tile, kernel.areas.kept), kernel.areas.kept, stack);
      else stack.push(total(tile, kernel.areas.kept), tile.positions);
    }
    return tile;
  }

  // The states that one of several tiles keeps: its totals, and then its left nodes.
  static int kept_by(const Kernel& kernel, const Tile& tile) {
    return (covering(tile.size(), kernel.lanes) + kSpareLanes) * kernel.lanes;
  }

  // The next tiles whose inputs, and whose outputs, are to be prefetched.
  struct Outlook {
    Tile read, written;
  };

  // Half of a scan of so many tiles: up their trees, or later down them.
  GPUSCAN_OUTLINED void take_half(bool goes_up, Tile tile, Index count, Stack& stack, Outlook& outlook) {
    for (int n = 0; n < count; ++n, tile = tiling.after(tile)) {
      if (n % 2 == 0) {  // it takes two halves to prefetch a tile
        buffers.look_ahead_to(outlook.read, outlook.written);
        outlook = {tiling.after(outlook.read), tiling.after(outlook.written)};
      }
      const int totals = kernel.areas.kept + n * kept_by(kernel, tiling.whole),
                left_totals = totals + states.rounded(tile.lines());
      load(tile);
      if (goes_up) states.copy(totals, total(tile, left_totals), tile.lines()), stack.push(totals, tile.positions);
      else scan(tile, totals, left_totals, stack);
    }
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
