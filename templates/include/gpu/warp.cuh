// Tree order across lanes. Each primitive works on groups of kCount lanes, kStride apart, and the
// whole warp must call it.
#pragma once
#include "../elements.h"
#include "hardware.cuh"

namespace gpuscan {

// The prefix before a node of the tree, and the prefix through its last element.
template <class Call> struct Span {
  StateOf<Call> begin, end;
};

template <class T> GPUSCAN_INLINE T from_lane(T value, int lane) {
  Pieces<T> pieces(value);
#pragma unroll
  for (unsigned& piece : pieces.at) piece = __shfl_sync(0xffffffffu, piece, lane);
  return pieces.value();
}

// A lane's node and its sibling, in order.
template <class Call> struct Siblings {
  bool is_right;
  StateOf<Call> left, right;

  GPUSCAN_INLINE Siblings(StateOf<Call> own, int distance) : is_right(threadIdx.x & distance) {
    const auto other = from_lane(own, (threadIdx.x ^ distance) % 32);
    left = is_right ? other : own;
    right = is_right ? own : other;
  }

  GPUSCAN_INLINE StateOf<Call> total() const { return Elements<Call>::combine(left, right); }
};

// From each lane's total to the group's, in every lane.
template <class Call, int kCount, int kStride = 1>
GPUSCAN_INLINE StateOf<Call> sweep_up(StateOf<Call> total) {
  if constexpr (kCount == 1) return total;
  else return sweep_up<Call, kCount / 2, kStride * 2>(Siblings<Call>(total, kStride).total());
}

// From the group's span and each lane's total to each lane's span.
template <class Call, int kCount, int kStride = 1>
GPUSCAN_INLINE Span<Call> sweep_down(StateOf<Call> total, Span<Call> span) {
  if constexpr (kCount > 1) {
    const Siblings<Call> pair(total, kStride);
    span = sweep_down<Call, kCount / 2, kStride * 2>(pair.total(), span);
    const auto middle = Elements<Call>::combine(span.begin, pair.left);
    span = {pair.is_right ? middle : span.begin, pair.is_right ? span.end : middle};
  }
  return span;
}

}  // namespace gpuscan
