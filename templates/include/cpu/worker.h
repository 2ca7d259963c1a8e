// One thread's work on tiles: fetch, total up the tree, hand prefixes down it, flush.
#pragma once
#include "cursor.h"
#include "stack.h"

namespace gpuscan {

template <class Call> class Worker {
  using E = Elements<Call>;
  using Store = States<Call>;
  const Tensors<Call>& tensors;
  const Tiling<Call>& tiling;
  Planes<Call> planes{tensors, tiling.whole()};
  Ahead<Call> ahead{planes, tiling.whole()};
  Segments<Call> segments{tensors};

  static int other(int area) { return Store::kFirst + Store::kSecond - area; }

  GPUSCAN_OUTLINED void lift(const Tile& tile) {
    const Cursor<Call> cursor(tensors, tile, planes, segments);
    Loops<Call> loops(ahead);
    loops.exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA { states.set(n, cursor.element(n)); });
    // What lies past the end of a line can reach only its total, or a trap in a user's own C++.
    if ((kScans<Call> && !Call::kHasCxx) || tile.start + tile.positions <= tensors.view.length) return;
    loops.exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA {
      states.set(n, E::or_identity(cursor.is_inside(n), states.get(n)));
    });
  }

  void fetch(const Tile& tile) {
    if constexpr (Call::kOffsets) segments.move_to(tile);
    planes.fetch(tile, typename Call::Inputs{});
    planes.fetch(tile, typename Call::Mask{});
    planes.fetch(tile, typename Call::Resets{});
    if constexpr (Call::kSegmented) planes.fetch(tile, typename Call::Initial{});
  }

  // Returns where the lines' totals are. Each level's left nodes follow those of the level below.
  int sweep_up(const Tile& tile, int& lefts) {
    int nodes = Store::kFirst;
    for (int pairs = tile.rows * tile.positions / 2; pairs >= tile.rows; pairs /= 2, nodes = other(nodes)) {
      states.up(other(nodes), nodes, lefts, pairs, tile.columns);
      lefts += states.rounded(pairs * tile.columns);
    }
    return nodes;
  }

  // Returns where the prefix in front of each element is.
  int sweep_down(const Tile& tile, int prefixes, int lefts) {
    for (int pairs = tile.rows; pairs < tile.rows * tile.positions; pairs *= 2, prefixes = other(prefixes)) {
      lefts -= states.rounded(pairs * tile.columns);
      states.down(other(prefixes), prefixes, lefts, pairs, tile.columns);
    }
    return prefixes;
  }

  // The prefix through an element is the one in front of the next, unless it is a row's last.
  void append(const Tile& tile, int prefixes, int ends) {
    const int row_size = tile.positions * tile.columns;
    if (tile.rows == 1) return states.copy(prefixes + row_size, ends, tile.columns);
    for (int row = 0; row < tile.rows; ++row)
      for (int column = 0; column < tile.columns; ++column)
        states.set(prefixes + (row + 1) * row_size + column, states.get(ends + row * tile.columns + column));
  }

  GPUSCAN_OUTLINED void finish(const Tile& tile, Index results) {
    planes.fetch(tile, typename Call::IfEmpty{});
    planes.fetch(tile, typename Call::Outputs{});
    const Cursor<Call> cursor(tensors, tile, planes, segments);
    Loops<Call>(ahead).exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA {
      auto value = states.get(results + n).value;
      if constexpr (Call::kExclusive) value = E::before({value}, cursor.element(n), cursor.initial(n));
      E::store(cursor.at(n), value, Call::kReduce ? Position{} : cursor.position(n));
    });
    planes.flush(tile, typename Call::Outputs{});
  }

  // Gathers the results at the ends of segments, as many at a time as the tile has positions.
  void finish_segments(const Tile& tile, int results, int spare) {
    for (Index first = segments.first; first < segments.last; first += tile.positions) {
      const int count = min(segments.last - first, tile.positions);
      for (int row = 0, to = spare; row < tile.rows; ++row) {
        for (Index segment = first; segment < first + count; ++segment) {
          const Index end = segments.end_of(segment);
          const bool is_empty = end == tensors.offsets()[segment];
          const int from = results + (row * tile.positions + max(end - 1 - tile.start, 0)) * tile.columns;
          for (int column = 0; column < tile.columns; ++column)
            states.set(to++, E::or_identity(!is_empty, states.get(from + column)));
        }
      }
      finish({tile.first, first, tile.rows, tile.columns, count}, spare);
    }
  }

  void scan(const Tile& tile, Stack<Call>& stack) {
    if (tile.positions == 1 && !Call::kExclusive && !Call::kReduce) return stack.push(0, 1), finish(tile, stack.prefix());
    int lefts = Store::kLefts;
    const int totals = sweep_up(tile, lefts);
    states.copy(other(totals), stack.prefix(), tile.lines());
    stack.push(totals, tile.positions);
    const int prefixes = sweep_down(tile, other(totals), lefts);
    if (!Call::kExclusive && tile.start + tile.positions <= tensors.view.length) append(tile, prefixes, stack.prefix());
    const int results = prefixes + (Call::kExclusive ? 0 : tile.columns);
    if constexpr (Call::kReduce) finish_segments(tile, results, other(prefixes));
    else finish(tile, results);
  }

 public:
  Store states{ahead, tiling.whole().size()};

  Worker(const Tensors<Call>& tensors, const Tiling<Call>& tiling) : tensors(tensors), tiling(tiling) {}

  // For the start of the tile's lines.
  Stack<Call> new_stack(const Tile& tile) {
    if constexpr (kScans<Call> && !Call::kElementwise) states.fill(Store::kStack, tile.lines(), E::identity());
    for (int n = 0; Call::Initial::kSize > 0 && n < tile.rows; ++n)
      for (int column = 0; column < tile.columns; ++column) {
        const LineIndex line{tile.first.batch, tile.first.row + n, tile.first.column + column};
        states.set(Store::kStack + n * tile.columns + column, {E::initial(Cell<Call>{tensors, line, 0})});
      }
    return {states, Store::kStack, tile.lines(), kScans<Call>};
  }

  // Takes so many tiles of one bundle, and returns the next. Unless it `scans`, it only totals them.
  GPUSCAN_OUTLINED Tile take(Tile tile, Index count, Stack<Call>& stack, bool scans) {
    for (Tile next; count > 0; --count, tile = next) {
      next = tiling.after(tile);
      ahead.aim_at(planes, next);
      fetch(tile);
      if constexpr (Call::kElementwise) {
        finish(tile, 0);
      } else {
        lift(tile);
        int lefts = Store::kLefts;
        if (kScans<Call> && scans) scan(tile, stack);
        else stack.push(sweep_up(tile, lefts), tile.positions);
      }
    }
    return tile;
  }

  // Of a reduction, once the stack has had all of the tile's lines.
  void finish_lines(const Tile& tile, Stack<Call>& stack) {
    const int totals = stack.folded();
    states.fill(Store::kFirst, tile.lines(), E::identity());
    states.combine(totals, Store::kFirst, totals, tile.lines());
    finish({tile.first, 0, tile.rows, tile.columns, 1}, totals);
  }
};

}  // namespace gpuscan
