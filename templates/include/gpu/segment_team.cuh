// The look-back of a reduction or a transform by offsets. A tile needs one prefix at most, and knows how
// far back its segment begins, which is mostly in the tile before. So unlike a scan's look-back, this one
// takes a level at a time in loops that are not unrolled: wide states then cost few registers.
#pragma once
#include "team.cuh"

namespace gpuscan {

template <class Spec> struct SegmentTeam : Team<Spec> {
  using Base = Team<Spec>;
  using Base::await, Base::Base, Base::kBits, Base::kSize, Base::member, Base::tile;
  using E = Elements<Spec>;
  using State = StateOf<Spec>;

  // Publishes the total of the highest node that ends with this tile. Nothing before a restart counts.
  GPUSCAN_INLINE void publish_highest(State total) const {
#pragma unroll 1
    for (int level = 0; level < Spec::kLevels && this->digit(level) == kSize - 1; ++level) {
      if (__any_sync(0xffffffffu, total.restarts)) break;  // all lines share their offsets
      const State child = child_if(member < kSize - 1, this->back_to_child(level));
      total = node(member < kSize - 1 ? child : total, 0, kSize);
    }
    this->publish(total);
  }

  // The prefix through the line's first `count` tiles, for a segment that begins in tile `first`.
  GPUSCAN_INLINE State prefix(unsigned count, unsigned first) const {
    if (count == first + 1) return E::combine(E::identity(), await(tile.step - first));
    State prefix = E::identity();
#pragma unroll 1
    for (int shift = (31 - __clz(count ^ first)) / kBits * kBits; shift >= 0; shift -= kBits) {
      const unsigned children = (count >> shift) % kSize, end = ((count >> shift) - children + member + 1) << shift;
      const State child = child_if(member < children && end > first, tile.step + 1 - end);
#pragma unroll 1
      for (unsigned size = kSize / 2; size > 0; size /= 2)
        if (children & size) prefix = E::combine(prefix, node(child, children & -(2 * size), size));
    }
    return prefix;
  }

 private:
  GPUSCAN_INLINE State child_if(bool is_wanted, unsigned back) const {
    const State child = is_wanted ? await(back) : E::identity();
    __syncwarp();
    return child;
  }

  // The total of `size` members' children, from member `first` on.
  GPUSCAN_INLINE State node(State child, unsigned first, unsigned size) const {
#pragma unroll 1
    for (unsigned distance = 1; distance < size; distance *= 2) child = E::combine(child, from_partner(child, distance));
    return from_lane(child, threadIdx.x % 32 - member + first);
  }
};

}  // namespace gpuscan
