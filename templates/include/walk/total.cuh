// One thread's total of a range of positions. In tree order that joins, from left to right, the largest
// nodes that fit in it: they grow while its start is less aligned than they are, and then shrink.
#pragma once
#include "stored_nodes.cuh"

namespace gpuscan {

template <class Spec, int kWidth> struct Walk {
  using Totals = States<Spec, kWidth>;
  static constexpr int kUnrolled = 8;  // positions
  const Strip<Spec, kWidth>& strip;
  const Range range;
  bool is_first_node;  // the total has no node in it yet
  int next = range.begin;
  Totals total = Totals::identity();

  // `leaves` is the part of the range whose nodes are stored.
  GPUSCAN_INLINE Totals totalled(const StoredNodes<Spec, kWidth>& stored, Range leaves) {
    grow<1>();
    Totals left_of_16 = total, left_of_32 = total;  // halves that wait for their other halves
#pragma unroll 1
    while (range.end - next >= kUnrolled) {
      Totals found;
      if (next >= leaves.begin && next < leaves.end) {
        const int fitting = 1 << (31 - __clz(leaves.end - next)), bits = next | fitting, count = bits & -bits;
        found = stored.node(next, count), next += count;
      } else {
        const int first = next;
        found = node<kUnrolled>(first), next += kUnrolled;
        if (waits<16>(first, found, left_of_16) || waits<32>(first, found, left_of_32)) continue;
      }
      take(found);
    }
    shrink<kUnrolled / 2>();
    return total;
  }

 private:
  template <int kCount> GPUSCAN_INLINE Totals node(int first) const {
    if constexpr (kCount == 1) return strip.lift(first);
    else return node<kCount / 2>(first).then(node<kCount / 2>(first + kCount / 2));
  }

  // If the range holds all of the node of kCount positions round this one, `half` is one of its halves.
  // The left one is kept, and the right one is joined to it.
  template <int kCount> GPUSCAN_INLINE bool waits(int position, Totals& half, Totals& left) const {
    if (!range.holds(position & -kCount, kCount)) return false;
    if (position % kCount < kCount / 2) return left = half, true;
    return half = left.then(half), false;
  }

  GPUSCAN_INLINE void take(const Totals& node) {
    total = is_first_node ? node : total.then(node);
    is_first_node = false;
  }

  template <int kCount> GPUSCAN_INLINE void take_if_it_fits() {
    if (range.end - next >= kCount) take(node<kCount>(next)), next += kCount;
  }

  template <int kCount> GPUSCAN_INLINE void grow() {
    if ((next & (2 * kCount - 1)) == kCount) take_if_it_fits<kCount>();
    if constexpr (2 * kCount < kUnrolled) grow<2 * kCount>();
  }

  template <int kCount> GPUSCAN_INLINE void shrink() {
    take_if_it_fits<kCount>();
    if constexpr (kCount > 1) shrink<kCount / 2>();
  }
};

}  // namespace gpuscan
