// Tree order within a tile, a level at a time, back and forth between two areas. On the way up a
// scan keeps each pair's left node; on the way down that takes the pair's prefix to its middle.
#pragma once
#include "loops.h"
#include "states.h"

namespace gpuscan::cpu {

template <class Call> class Sweeps {
  using E = Elements<Call>;
  using S = States<Call>;
  static constexpr int kLanes = S::kLanes, kFewLanes = min(kLanes, 8);

  struct Places {
    Index at, stride;
  };

  static GPUSCAN_INLINE int rounded(unsigned count) { return (count + kLanes - 1) / kLanes * kLanes; }

  // For columns. Each run is written in turn, and so overwrites what the one before it ran on into.
  template <int kWidth, bool kCopies>
  static GPUSCAN_INLINE void combine_runs(Frame& frame, int count, int width, Places to, Places left, Places right, Places copy) {
    S& states = S::of(frame);
    Loops<Call> loops(frame);
    for (; count > 0; --count) {
      for (Index first = 0; kCopies && copy.stride > 0 && first < width; first += kWidth)
        in_lanes<kWidth>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { states.set(copy.at + n, states.get(left.at + n)); });
      loops.template at_least<kWidth>(width, right.at, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        states.set(to.at + n, E::combine(states.get(left.at + n), states.get(right.at + n)));
      });
      to.at += to.stride, left.at += left.stride, right.at += right.stride, copy.at += copy.stride;
    }
  }

  static GPUSCAN_OUTLINED void combine_runs(Frame& frame, int count, int width, Places to, Places left, Places right, Places copy) {
    if (kLanes > 1 && width <= kFewLanes && count > 1)
      return combine_runs<kFewLanes, kScans<Call>>(frame, count, kFewLanes, to, left, right, {copy.at, max(copy.stride, 1)});
    combine_runs<kLanes, kScans<Call>>(frame, count, width, to, left, right, copy);
  }

 public:
  static void combine(Frame& frame, int to, int left, int right, int count) {
    combine_runs(frame, 1, count, {to}, {left}, {right}, {});
  }

  static int up(Frame& frame, const Tile& tile, int first_left) {
    S& states = S::of(frame);
    const int rows = tile.rows, width = tile.columns;
    Index from = S::kAreas.first, to = S::kAreas.second, lefts = first_left;
    auto for_levels = [&](auto level) GPUSCAN_INLINE_LAMBDA {
      for (int pairs = rows * tile.positions / 2; pairs >= rows; pairs /= 2) {
        level(pairs);
        lefts += rounded(pairs * width), from = to, to = S::kAreas.other(to);
      }
      return from;
    };
    if (width > 1)
      return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
        combine_runs(frame, pairs, width, {to, width}, {from, 2 * width}, {from + width, 2 * width}, {lefts, width});
      });
    Loops<Call> loops(frame);
    return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
      loops.template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        const auto left = states.get(from + 2 * n), right = states.get(from + 2 * n + 1);
        if (kScans<Call>) states.set(lefts + n, left);
        states.set(to + n, E::combine(left, right));
      });
    });
  }

  static int down(Frame& frame, const Tile& tile, int first_left, int prefixes) {
    S& states = S::of(frame);
    const int width = tile.columns, end = tile.rows * tile.positions;
    Index from = prefixes, to = S::kAreas.other(from), lefts = first_left;
    for (int pairs = tile.rows; pairs < end; pairs *= 2) lefts += rounded(pairs * width);
    auto for_levels = [&](auto level) GPUSCAN_INLINE_LAMBDA {
      for (int pairs = tile.rows; pairs < end; pairs *= 2) {
        lefts -= rounded(pairs * width);
        level(pairs);
        from = to, to = S::kAreas.other(to);
      }
      return from;
    };
    if (width > 1)
      return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
        combine_runs(frame, pairs, width, {to + width, 2 * width}, {from, width}, {lefts, width}, {to, 2 * width});
      });
    Loops<Call> loops(frame);
    return for_levels([&](int pairs) GPUSCAN_INLINE_LAMBDA {
      loops.template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        const auto before = states.get(from + n), middle = E::combine(before, states.get(lefts + n));
        states.set(to + 2 * n, before);
        states.set(to + 2 * n + 1, middle);
      });
    });
  }
};

}  // namespace gpuscan::cpu
