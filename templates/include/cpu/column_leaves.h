// The leaves of a tile of several columns. A leaf is four positions of one column, and a vector holds those of
// neighbouring columns, so they need no shuffles. Their buffers may have any pitch,
// so a tile that takes only part of a wide row needs no copy.
#pragma once
#include "cursor.h"
#include "states.h"

namespace gpuscan::cpu {

template <class Spec> class ColumnLeaves {
 public:
  static constexpr int kPositions = kColumnLeafPositions;
  // Enough columns to fill a vector of each operand and each field.
  static constexpr int kWidth = Spec::kVectorBytes / min(kElementSizes<Spec>.smallest, 4);

 private:
  using E = Elements<Spec>;
  using S = States<Spec>;
  using State = StateOf<Spec>;
  static constexpr int kPassesFused = 2;

  // Calls `visit` with each leaf's index in the tile, and a function that gives the Accessor of each of its elements.
  template <class Visit> static GPUSCAN_INLINE void for_leaves(Frame& frame, const Tile& tile, const Cursor<Spec>& cursor, Visit visit) {
    Loops<Spec> loops(frame);
    const Index columns = tile.columns, leaves_per_column = tile.rows * tile.positions / kPositions;
    Index vectors_taken = 0;
    for (Index leaf = 0; leaf < leaves_per_column; ++leaf)
      for (Index first = 0; first < columns; first += kWidth) {
        loops.template prefetch_for_block<kPositions * kWidth, kPassesFused>(vectors_taken++);
        // The last vector may overlap the one before.
        in_lanes<kWidth>(min(first, columns - kWidth), [&](Index column) GPUSCAN_INLINE_LAMBDA {
          auto at = [&](int in_leaf) GPUSCAN_INLINE_LAMBDA { return cursor.in_column(leaf * kPositions + in_leaf, column); };
          visit(leaf * columns + column, at);
        });
      }
  }

 public:
  template <bool kIsPadded> static void lift(Frame& frame, const Tile& tile, int) {
    S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_leaves(frame, tile, cursor, [&](Index leaf, auto at) GPUSCAN_INLINE_LAMBDA {
      auto element = [&](int in_leaf) GPUSCAN_INLINE_LAMBDA { return cursor.template element_or_identity<kIsPadded>(at(in_leaf)); };
      const State left = E::combine(element(0), element(1));
      states.set(S::kAreas.first + leaf, E::combine(left, E::combine(element(2), element(3))));
    });
  }

  // It lifts the elements again, so their states need not be stored.
  static void finish(Frame& frame, const Tile& tile, int, Prefixes of_leaves) {
    const S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_leaves(frame, tile, cursor, [&](Index leaf, auto at) GPUSCAN_INLINE_LAMBDA {
      const State before = states.get(of_leaves.exclusive + leaf), first = cursor.element(at(0));
      const State through_first = E::combine(before, first);
      const State through_second = E::combine(before, E::combine(first, cursor.element(at(1))));
      const State through_third = E::combine(through_second, cursor.element(at(2)));
      cursor.finish(at(0), Spec::kExclusive ? before : through_first);
      cursor.finish(at(1), Spec::kExclusive ? through_first : through_second);
      cursor.finish(at(2), Spec::kExclusive ? through_second : through_third);
      cursor.finish(at(3), Spec::kExclusive ? through_third : states.get(of_leaves.inclusive + leaf));
    });
  }
};

}  // namespace gpuscan::cpu
