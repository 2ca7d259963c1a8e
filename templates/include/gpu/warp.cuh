// Tree order across lanes. The whole warp must call each function.
#pragma once
#include "../elements.h"
#include "hardware.cuh"

namespace gpuscan {

// The prefix before a node of the tree, and the prefix through its last element.
template <class Spec> struct Prefixes {
  StateOf<Spec> before, through;
};

// kCount lanes, kStride apart. Each is a member, with one of kCount neighbouring nodes of the tree.
template <class Spec, int kCount, int kStride = 1> struct Lanes {
  using E = Elements<Spec>;
  using State = StateOf<Spec>;

  static GPUSCAN_INLINE unsigned member() { return threadIdx.x / kStride % kCount; }
  static GPUSCAN_INLINE bool is_last() { return member() == kCount - 1; }

  static GPUSCAN_INLINE State from_member(State own, unsigned other) {
    if constexpr (kCount == 1) return own;
    else return from_lane(own, (threadIdx.x % 32 & ~((kCount - 1) * kStride)) | other % kCount * kStride);
  }

  // The other members combine in the wrong order, which spares all of them a choice of sides.
  static GPUSCAN_INLINE State total_in_first(State own) {
#pragma unroll
    for (int width = 1; width < kCount; width *= 2) own = E::combine(own, from_partner(own, width * kStride));
    return own;
  }

  static GPUSCAN_INLINE State total(State own) { return from_member(total_in_first(own), 0); }

  // Each of the first `members` gets the total of the largest node that ends with it, as in a Fenwick tree.
  static GPUSCAN_INLINE State sweep_up(State node, unsigned members = kCount) {
#pragma unroll
    for (unsigned width = 1; width < kCount && 2 * width <= members; width *= 2) {
      const State parent = E::combine(from_partner(node, width * kStride), node);
      node = E::either((member() + 1) % (2 * width) == 0, parent, node);
    }
    return node;
  }

  // From the prefixes round all the members, and what `sweep_up` gave, to those round each member.
  static GPUSCAN_INLINE Prefixes<Spec> sweep_down(State node, Prefixes<Spec> outer) {
    // `front` is the member just in front of this one's node. In front of the first is, by wrapping round,
    // the last, so that one holds `outer.before`. Each round settles the members with one more node in front.
    const unsigned front = (member() & (member() + 1)) - 1;
    State through = outer.before;
#pragma unroll
    for (int width = 1; width < kCount; width *= 2)
      through = E::either(is_last(), outer.before, E::combine(width == 1 ? through : from_member(through, front), node));
    return {from_member(through, member() - 1), E::either(is_last(), outer.through, through)};
  }
};

}  // namespace gpuscan
