// The leaves of a tile of one column. Elements go between their operands and a square's registers, so
// only the squares' totals, which are the leaves, are stored as states. That saves two of a scan's four
// passes over the tile, and one of a reduction's two.
#pragma once
#include "cursor.h"
#include "pairs.h"
#include "square.h"

namespace gpuscan::cpu {

template <class Spec> class LineLeaves {
  using S = States<Spec>;
  static constexpr int kSide = Square<Spec>::kSide, kPassesFused = 2;
  // A square's lowest nodes are elements, or pairs of them.
  static constexpr int kNodeElements = Pairs<Spec>::kAreUsed ? 2 : 1;
  // A block is the fewest squares that take a whole vector of each operand. More would spill registers.
  static constexpr int kBlockNodes = max(kSide * kSide, Spec::kVectorBytes / kElementSizes<Spec>.smallest);
  using BlockStates = StateArrays<Spec, kBlockNodes>;

  // Calls `visit` with each node's index in the tile and in the block. GCC vectorises the loop and then
  // unrolls it, so the block's states stay in registers. If it could unroll it first, it would not vectorise it.
  template <class Visit> static GPUSCAN_INLINE void for_nodes(Index block, Visit visit) {
    // The remainder changes nothing. It shows GCC that `first + n` cannot wrap round.
    const unsigned first = unsigned(block) % (kMaxElements / kBlockNodes) * kBlockNodes;
#pragma GCC ivdep
#pragma GCC unroll 8
    for (int n = 0; n < kBlockNodes; ++n) visit(first + n, n);
  }

  // Calls `visit` with the first leaf of each square of a block, and where its nodes are in the block.
  template <class Visit> static GPUSCAN_INLINE void for_squares(Index block, Visit visit) {
#pragma GCC unroll 2
    for (int first = 0; first < kBlockNodes; first += kSide * kSide) visit(block * (kBlockNodes / kSide) + first / kSide, first);
  }

  template <class Body> static GPUSCAN_INLINE void for_blocks(Frame& frame, const Tile& tile, Body body) {
    Loops<Spec>(frame).template in_blocks<kWidth, kPassesFused>(tile.size(), body);
  }

 public:
  static constexpr int kPositions = kSide * kNodeElements, kWidth = kBlockNodes * kNodeElements;

  template <bool kIsPadded> static void lift(Frame& frame, const Tile& tile, int left_totals) {
    S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_blocks(frame, tile, [&](Index block) GPUSCAN_INLINE_LAMBDA {
      const Float16Inputs<Spec, kBlockNodes> inputs(cursor.in_only_column(block * kWidth));
      BlockStates lifted;
      for_nodes(block, [&](unsigned node, int n) GPUSCAN_INLINE_LAMBDA {
        if constexpr (Pairs<Spec>::kAreUsed) lifted.set(n, Pairs<Spec>::template total<kIsPadded>(cursor, node));
        else lifted.set(n, cursor.template element_or_identity<kIsPadded>(inputs.at(cursor.in_only_column(node), n)));
      });
      for_squares(block, [&](Index leaf, int first) GPUSCAN_INLINE_LAMBDA {
        Square<Spec>::up_one(states, lifted, first, left_totals + leaf * (kSide - 1), S::kAreas.first + leaf);
      });
    });
  }

  static void finish(Frame& frame, const Tile& tile, int left_totals, Prefixes of_leaves) {
    const S& states = S::of(frame);
    const Cursor<Spec> cursor(frame, tile);
    for_blocks(frame, tile, [&](Index block) GPUSCAN_INLINE_LAMBDA {
      BlockStates exclusive, inclusive;
      for_squares(block, [&](Index leaf, int first) GPUSCAN_INLINE_LAMBDA {
        const Prefixes from{of_leaves.exclusive + leaf, of_leaves.inclusive + leaf};
        Square<Spec>::down_one(states, from, left_totals + leaf * (kSide - 1), exclusive, inclusive, first);
      });
      for_nodes(block, [&](unsigned node, int n) GPUSCAN_INLINE_LAMBDA {
        if constexpr (Pairs<Spec>::kAreUsed) Pairs<Spec>::finish(cursor, node, exclusive.get(n), inclusive.get(n));
        else cursor.finish(cursor.in_only_column(node), (Spec::kExclusive ? exclusive : inclusive).get(n));
      });
    });
  }
};

}  // namespace gpuscan::cpu
