// The bottom of a tile's tree, fused with the lift and the finish. Elements go between their operands
// and a square's registers, so only the squares' totals, which are the leaves, are stored as states.
// That saves two of a scan's four passes over the tile, and one of a reduction's two.
#pragma once
#include "cursor.h"
#include "square.h"

namespace gpuscan::cpu {

template <class Spec> class Leaves {
  using S = States<Spec>;
  using BlockStates = StateArrays<Spec, kFusedElements>;
  static constexpr int kSide = Square<Spec>::kSide, kPassesFused = 2;

  // A block is kFusedElements consecutive elements. This calls `visit` with each one's index in the tile
  // and in the block. GCC vectorises the loop and then unrolls it, so the block's states stay in registers.
  template <class Visit> static GPUSCAN_INLINE void for_elements(Index block, Visit visit) {
    // The remainder changes nothing. It shows GCC that `first + n` cannot wrap round.
    const unsigned first = unsigned(block) % (kMaxElements / kFusedElements) * kFusedElements;
#pragma GCC ivdep
#pragma GCC unroll 16
    for (int n = 0; n < kFusedElements; ++n) visit(first + n, n);
  }

  // Calls `visit` with the first leaf of each square of a block, and where its elements are in the block.
  template <class Visit> static GPUSCAN_INLINE void for_squares(Index block, Visit visit) {
#pragma GCC unroll 4
    for (int first = 0; first < kFusedElements; first += kSide * kSide)
      visit(block * (kFusedElements / kSide) + first / kSide, first);
  }

  template <class Body> static GPUSCAN_INLINE void for_blocks(Frame& frame, const Tile& tile, Body body) {
    Loops<Spec>(frame).template in_blocks<kFusedElements, kPassesFused>(tile.size(), body);
  }

 public:
  // A reduction by offsets picks its results from among the states of all the elements.
  static constexpr bool kAreUsed = Square<Spec>::kIsUsed && Spec::kHasSimpleLiftAndFinish && !(Spec::kReduce && Spec::kOffsets);

  static void lift(Frame& frame, const Tile& tile, int left_totals) {
    S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_blocks(frame, tile, [&](Index block) GPUSCAN_INLINE_LAMBDA {
      BlockStates lifted;
      for_elements(block, [&](unsigned element, int n) GPUSCAN_INLINE_LAMBDA { lifted.set(n, cursor.element(element)); });
      for_squares(block, [&](Index leaf, int first) GPUSCAN_INLINE_LAMBDA {
        Square<Spec>::up_one(states, lifted, first, left_totals + leaf * (kSide - 1), S::kAreas.first + leaf);
      });
    });
  }

  static void finish(Frame& frame, const Tile& tile, int left_totals, Prefixes of_leaves) {
    const S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_blocks(frame, tile, [&](Index block) GPUSCAN_INLINE_LAMBDA {
      BlockStates prefixes;
      for_squares(block, [&](Index leaf, int first) GPUSCAN_INLINE_LAMBDA {
        const Prefixes from{of_leaves.exclusive + leaf, of_leaves.inclusive + leaf};
        Square<Spec>::template down_one<!Spec::kExclusive>(states, from, left_totals + leaf * (kSide - 1), prefixes, first);
      });
      for_elements(block, [&](unsigned element, int n) GPUSCAN_INLINE_LAMBDA { cursor.finish(element, prefixes.get(n)); });
    });
  }
};

}  // namespace gpuscan::cpu
