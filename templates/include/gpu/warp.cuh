// Tree order across lanes. Each primitive works on groups of kCount lanes, kStride apart, and the
// whole warp must call it.
#pragma once
#include "../elements.h"
#include "hardware.cuh"

namespace gpuscan {

// The prefix before a node of the tree, and the prefix through its last element.
template <class Spec> struct Prefixes {
  StateOf<Spec> before, through;
};

// A lane's node and its sibling, in order.
template <class Spec> struct Siblings {
  bool is_right;
  StateOf<Spec> left, right;

  GPUSCAN_INLINE Siblings(StateOf<Spec> own, int distance) : is_right(threadIdx.x & distance) {
    const auto other = from_lane(own, (threadIdx.x ^ distance) % 32);
    left = is_right ? other : own;
    right = is_right ? own : other;
  }

  GPUSCAN_INLINE StateOf<Spec> total() const { return Elements<Spec>::combine(left, right); }
};

// From each lane's total to the group's, in every lane.
template <class Spec, int kCount, int kStride = 1>
GPUSCAN_INLINE StateOf<Spec> sweep_up(StateOf<Spec> total) {
  if constexpr (kCount == 1) return total;
  else return sweep_up<Spec, kCount / 2, kStride * 2>(Siblings<Spec>(total, kStride).total());
}

// From the group's prefixes and each lane's total to each lane's prefixes.
template <class Spec, int kCount, int kStride = 1>
GPUSCAN_INLINE Prefixes<Spec> sweep_down(StateOf<Spec> total, Prefixes<Spec> prefixes) {
  if constexpr (kCount > 1) {
    const Siblings<Spec> pair(total, kStride);
    prefixes = sweep_down<Spec, kCount / 2, kStride * 2>(pair.total(), prefixes);
    const auto middle = Elements<Spec>::combine(prefixes.before, pair.left);
    prefixes = {pair.is_right ? middle : prefixes.before, pair.is_right ? prefixes.through : middle};
  }
  return prefixes;
}

}  // namespace gpuscan
