// Tree order within a tile, a level at a time, back and forth between two areas. On the way up a
// scan keeps each pair's left node; on the way down that takes the pair's prefix to its middle.
// Where there are squares, they take the lowest levels of a single column.
#pragma once
#include "loops.h"
#include "square.h"

namespace gpuscan::cpu {

template <class Spec> class Sweeps {
  using E = Elements<Spec>;
  using S = States<Spec>;
  static constexpr int kLanes = S::kLanes, kFewLanes = min(kLanes, 8), kSide = Square<Spec>::kSide;

  struct Runs {
    Index at, stride;

    GPUSCAN_INLINE Index operator[](Index run) const { return at + run * stride; }
  };

  static GPUSCAN_INLINE int rounded(unsigned count) { return (count + kLanes - 1) / kLanes * kLanes; }

  // Each run is written in turn, and so overwrites what the one before it ran on into.
  template <int kWidth>
  static GPUSCAN_INLINE void combine_runs(Frame& frame, Index count, int width, Runs to, Runs left, Runs right, Runs copy) {
    S& states = S::of(frame);
    Loops<Spec> loops(frame);
    for (Index run = 0; run < count; ++run) {
      for (Index first = 0; kScans<Spec> && copy.at >= 0 && first < width; first += kWidth)
        in_lanes<kWidth>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { states.set(copy[run] + n, states.get(left[run] + n)); });
      loops.template at_least<kWidth>(width, run * width, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        states.set(to[run] + n, E::combine(states.get(left[run] + n), states.get(right[run] + n)));
      });
    }
  }

  static GPUSCAN_OUTLINED void combine_long_runs(Frame& frame, int count, int width, Runs to, Runs left, Runs right, Runs copy) {
    combine_runs<kLanes>(frame, count, width, to, left, right, copy);
  }

  // One level of a tile with several columns. A scan also copies the left operands.
  static GPUSCAN_INLINE void across(Frame& frame, int pairs, int width, Runs to, Runs left, Runs right, Runs copy) {
    if (copy.at < 0) __builtin_unreachable();  // spares each run a test
    // Few columns get a loop of their own, unless a wide state would make it slow to build.
    constexpr bool kIsNarrow = sizeof(typename S::State) <= 16;
    if (kIsNarrow && width <= kFewLanes) combine_runs<kFewLanes>(frame, pairs, kFewLanes, to, left, right, copy);
    else combine_long_runs(frame, pairs, width, to, left, right, copy);
  }

 public:
  static void combine(Frame& frame, int to, int left, int right, int count) {
    combine_long_runs(frame, 1, count, {to}, {left}, {right}, {-1});
  }

  static int up(Frame& frame, const Tile& tile, int first_left) {
    S& states = S::of(frame);
    const Index rows = tile.rows, width = tile.columns;
    Index from = S::kAreas.first, to = S::kAreas.second, left_totals = first_left;
    int nodes = rows * tile.positions;
    if constexpr (kHasSquares<Spec>)
      while (width == 1 && nodes >= kSide * rows) {
        nodes /= kSide;
        Square<Spec>::up(frame, nodes, from, left_totals, to);
        left_totals += Square<Spec>::left_nodes_for(nodes), from = to, to = S::kAreas.other(to);
      }
    auto for_levels = [&](auto level) GPUSCAN_INLINE_LAMBDA {
      for (int pairs = nodes / 2; pairs >= rows; pairs /= 2) {
        level(pairs);
        left_totals += rounded(pairs * width), from = to, to = S::kAreas.other(to);
      }
      return from;
    };
    if (width > 1)
      return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
        across(frame, pairs, width, {to, width}, {from, 2 * width}, {from + width, 2 * width}, {left_totals, width});
      });
    Loops<Spec> loops(frame);
    return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
      loops.template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        const auto left = states.get(from + 2 * n), right = states.get(from + 2 * n + 1);
        if (kScans<Spec>) states.set(left_totals + n, left);
        states.set(to + n, E::combine(left, right));
      });
    });
  }

  static int down(Frame& frame, const Tile& tile, int first_left, int prefixes) {
    const int size = tile.rows * tile.positions;
    int nodes = size, left_totals = first_left;
    while (kHasSquares<Spec> && tile.columns == 1 && nodes >= kSide * tile.rows)
      left_totals += Square<Spec>::left_nodes_for(nodes /= kSide);
    int from = down_by_levels(frame, tile, nodes, left_totals, prefixes);
    if constexpr (kHasSquares<Spec>)
      for (; nodes < size; nodes *= kSide, from = S::kAreas.other(from)) {
        left_totals -= Square<Spec>::left_nodes_for(nodes);
        Square<Spec>::down(frame, nodes, from, left_totals, S::kAreas.other(from));
      }
    return from;
  }

 private:
  // As far as the level that has `end` nodes in each column.
  static GPUSCAN_INLINE int down_by_levels(Frame& frame, const Tile& tile, Index end, int first_left, int prefixes) {
    S& states = S::of(frame);
    const Index width = tile.columns;
    Index from = prefixes, to = S::kAreas.other(from), left_totals = first_left;
    for (int pairs = tile.rows; pairs < end; pairs *= 2) left_totals += rounded(pairs * width);
    auto for_levels = [&](auto level) GPUSCAN_INLINE_LAMBDA {
      for (int pairs = tile.rows; pairs < end; pairs *= 2) {
        left_totals -= rounded(pairs * width);
        level(pairs);
        from = to, to = S::kAreas.other(to);
      }
      return from;
    };
    if (width > 1)
      return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
        across(frame, pairs, width, {to + width, 2 * width}, {from, width}, {left_totals, width}, {to, 2 * width});
      });
    Loops<Spec> loops(frame);
    return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
      loops.template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        const auto before = states.get(from + n), middle = E::combine(before, states.get(left_totals + n));
        states.set(to + 2 * n, before);
        states.set(to + 2 * n + 1, middle);
      });
    });
  }
};

}  // namespace gpuscan::cpu
