// Tree order in sequence, over elements or over equal nodes. After m of them the stack holds one
// finished subtree for each set bit of m, with the prefix through it; the next one merges with
// the subtrees of its own size.
#pragma once
#include "elements.h"

namespace gpuscan {

template <class Call, int kBits> struct Stack {
  using E = Elements<Call>;
  using State = StateOf<Call>;
  struct {
    State total, prefix;
  } levels[kBits + 1];  // levels[0] holds the initial value
  int top;

  GPUSCAN_INLINE void start(State initial) { levels[top = 0].prefix = initial; }
  GPUSCAN_INLINE State prefix() const { return levels[top].prefix; }

  // Takes the one after the first m, and returns the prefix through it.
  GPUSCAN_INLINE State push(Index m, State total) {
    for (; m % 2; m /= 2) total = E::combine(levels[top--].total, total);
    const State through = E::combine(levels[top].prefix, total);
    levels[++top] = {total, through};
    return through;
  }

  // Padded with the identity, as a reduction is.
  GPUSCAN_INLINE State total() const {
    State total = E::identity();
    for (int level = top; level > 0; --level) total = E::combine(levels[level].total, total);
    return total;
  }
};

}  // namespace gpuscan
