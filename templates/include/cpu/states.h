// A thread's states, with each field in an array of its own so that loops over them vectorise.
// They are named by their place in those arrays.
#pragma once
#include "loops.h"

namespace gpuscan {

template <class Call> class States {
  using E = Elements<Call>;
  using State = StateOf<Call>;
  static constexpr int kLanes = Limits<Call>::kLanes;
  // A tile's states, and room for each level of its tree to run on.
  static constexpr int kArea = Limits<Call>::kTile + 12 * kLanes;

 public:
  // A sweep goes back and forth between the first two.
  static constexpr int kFirst = 0, kSecond = kArea, kLefts = 2 * kArea, kStack = 3 * kArea;
  static constexpr int kCount = kStack + Limits<Call>::kStack;

  static int rounded(int count) { return unsigned(count + kLanes - 1) / kLanes * kLanes; }

  // What loops run on into must not be stray bytes: denormals are slow.
  States(Ahead<Call>& ahead, int tile_size) : ahead(ahead) {
    for (int area = 0; area < kStack; area += kArea) fill(area, tile_size + 12 * kLanes, E::identity());
  }

  GPUSCAN_INLINE State get(Index n) const {
    if constexpr (Call::kSegmented) return {values.get(n), restarts[n]};
    else return {values.get(n)};
  }

  GPUSCAN_INLINE void set(Index n, State state) {
    values.set(n, state.value);
    if constexpr (Call::kSegmented) restarts[n] = state.restarts;
  }

  GPUSCAN_OUTLINED void fill(Index to, int count, State state) {
    for (Index first = 0; first < count; first += kLanes)
      in_lanes<kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { set(to + n, state); });
  }

  GPUSCAN_OUTLINED void copy(Index to, Index from, int count) {
    for (Index first = 0; first < count; first += kLanes)
      in_lanes<kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { set(to + n, get(from + n)); });
  }

  void combine(int to, int left, int right, int count) { combine_runs<kLanes>(1, count, {to}, {left}, {right}, {-1}); }

  // One level up the tree: `pairs` pairs of neighbours, each `columns` wide. A scan keeps the left ones.
  void up(int to, int from, int lefts, int pairs, int columns) {
    if (columns == 1) return up_a_row(to, from, lefts, pairs);
    combine_runs<kLanes>(pairs, columns, {to, columns}, {from, 2 * columns}, {from + columns, 2 * columns},
                 {kScans<Call> ? lefts : -1, columns});
  }

  // One level down: from the prefix in front of each pair to those in front of both its halves.
  void down(int to, int from, int lefts, int pairs, int columns) {
    if (columns == 1) return down_a_row(to, from, lefts, pairs);
    combine_runs<kLanes>(pairs, columns, {to + columns, 2 * columns}, {from, columns}, {lefts, columns}, {to, 2 * columns});
  }

 private:
  Ahead<Call>& ahead;
  typename Call::template Values<kCount> values;
  int restarts[Call::kSegmented ? kCount : 1];

  struct Places {
    Index at, stride;
  };

  // Each run is written in turn, and so overwrites what the one before it ran on into.
  template <int kWidth>
  GPUSCAN_OUTLINED void combine_runs(int count, int width, Places to, Places left, Places right, Places copy_of_left) {
    if constexpr (kWidth == kLanes && kLanes > 8)
      if (width <= 8) return combine_runs<8>(count, 8, to, left, right, copy_of_left);
    if (kWidth < kLanes) width = kWidth;
    Loops<Call> loops(ahead);
    for (; count > 0; --count) {
      for (Index first = 0; kScans<Call> && copy_of_left.at >= 0 && first < width; first += kWidth)
        in_lanes<kWidth>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { set(copy_of_left.at + n, get(left.at + n)); });
      loops.template at_least<kWidth>(width, left.at, [&](Index n) GPUSCAN_INLINE_LAMBDA {
        set(to.at + n, E::combine(get(left.at + n), get(right.at + n)));
      });
      to.at += to.stride, left.at += left.stride, right.at += right.stride, copy_of_left.at += copy_of_left.stride;
    }
  }

  GPUSCAN_OUTLINED void up_a_row(Index to, Index from, Index lefts, int pairs) {
    Loops<Call>(ahead).template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
      const State left = get(from + 2 * n), right = get(from + 2 * n + 1);
      if (kScans<Call>) set(lefts + n, left);
      set(to + n, E::combine(left, right));
    });
  }

  GPUSCAN_OUTLINED void down_a_row(Index to, Index from, Index lefts, int pairs) {
    Loops<Call>(ahead).template at_least<kLanes>(pairs, kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
      const State before = get(from + n), middle = E::combine(before, get(lefts + n));
      set(to + 2 * n, before);
      set(to + 2 * n + 1, middle);
    });
  }
};

}  // namespace gpuscan
