// The loops that the compiler vectorises. Their bodies must not depend on one another.
#pragma once
#include "ahead.h"

namespace gpuscan {

template <int kLanes, class Body> GPUSCAN_INLINE void in_lanes(Index first, Body body) {
  GPUSCAN_VECTORISED
  for (Index lane = 0; lane < kLanes; ++lane) body(first + lane);
}

// They prefetch as they go.
template <class Call> class Loops {
  static constexpr int kPace = Ahead<Call>::kPace;
  Ahead<Call>& ahead;
  typename Ahead<Call>::Cursor cursor;

 public:
  GPUSCAN_INLINE explicit Loops(Ahead<Call>& ahead) : ahead(ahead), cursor(ahead.cursor) {}
  GPUSCAN_INLINE ~Loops() { ahead.cursor = cursor; }

  template <class Body> GPUSCAN_INLINE void exactly(unsigned count, Body body) {
    for (unsigned first = 0; first < count; first += 4 * kPace) {
      const unsigned end = min(count, first + 4 * kPace);
#pragma GCC unroll 1
      for (unsigned n = first; n + kPace <= end; n += kPace) ahead.advance(cursor);
      GPUSCAN_VECTORISED
      for (unsigned n = first; n < end; ++n) body(n);
    }
  }

  // Up to a multiple of kLanes. `phase` counts what earlier such loops have taken.
  template <int kLanes, class Body> GPUSCAN_INLINE void at_least(Index count, Index phase, Body body) {
    Index first = 0;
    do {
      if (Word(phase + first) % kPace < kLanes) ahead.advance(cursor);
      in_lanes<kLanes>(first, body);
    } while ((first += kLanes) < count);
  }
};

}  // namespace gpuscan
