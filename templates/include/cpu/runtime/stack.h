// Tree order above the tiles. For each line it holds the finished nodes, largest first, and in a
// scan the prefix through each. A new node merges with those of its own size.
#pragma once
#include "states.h"

namespace gpuscan::cpu {

class Stack {
  States& states;
  const int floor, lines;
  const bool has_prefixes;
  int top = 0;  // level 0 has no node, and its prefix is the initial value
  Index sizes[66];

  int total_at(int level) const { return floor + (2 * level + 1) * states.rounded(lines); }
  int prefix_at(int level) const { return floor + 2 * level * states.rounded(lines); }

 public:
  Stack(States& states, int floor, int lines, bool has_prefixes)
      : states(states), floor(floor), lines(lines), has_prefixes(has_prefixes) {}

  // Through all that has been pushed.
  int prefix() const { return prefix_at(top); }
  int first_free() const { return prefix_at(top + 1); }

  void push(int totals, Index size) {
    const int before = top;
    for (; top > 0 && sizes[top] == size; --top, size *= 2) {
      states.combine(total_at(top), total_at(top), totals, lines);
      totals = total_at(top);
    }
    sizes[++top] = size;
    if (top > before) states.copy(total_at(top), totals, lines);
    if (has_prefixes) states.combine(prefix_at(top), prefix_at(top - 1), total_at(top), lines);
  }

  // The total of all the nodes, padded to a power of two. It spoils the stack.
  int folded() {
    if (top > 1) states.fill_with_identity(total_at(++top), lines);
    for (; top > 1; --top) states.combine(total_at(top - 1), total_at(top - 1), total_at(top), lines);
    return total_at(1);
  }
};

}  // namespace gpuscan::cpu
