// Asks for the next tile's memory a little at a time, from within the loops that work on this one.
// Asked for all at once, it would stall the core just as reading it would.
#pragma once
#include "planes.h"

namespace gpuscan {

template <class Call> class Ahead {
  static constexpr int kLanes = Limits<Call>::kLanes, kSweeps = 1 + kScans<Call>;
  static constexpr int kAtOnce = covering(Limits<Call>::kElementBytes * kLanes, kCacheLine * kSweeps);
  static constexpr int kMost = 4 * covering(Limits<Call>::kElementBytes * Limits<Call>::kTile, kCacheLine);
  const char* lines[kMost + kAtOnce];
  int count = 0;

 public:
  // A loop keeps a copy of this in registers.
  struct Cursor {
    const char **next, **end;

    GPUSCAN_INLINE void advance() {
      if (next >= end) return;
#pragma GCC unroll 8
      for (int n = 0; n < kAtOnce; ++n) __builtin_prefetch(next[n], 0, 2);
      next += kAtOnce;
    }
  } cursor{lines, lines};

  // Notes the cache lines of a box.
  GPUSCAN_OUTLINED void operator()(Box box, int size) {
    for (Box::Side& side : box.sides) {
      if (side.from < 0) box.from += (side.count - 1) * side.from;
      side.from = max(side.from, -side.from), side.to = 0;
    }
    Index bytes = size;  // of a run that has no gap as long as a cache line
    for (int pass = 0; pass < 2; ++pass)
      for (Box::Side& side : box.sides)
        if (side.from < bytes + kCacheLine) bytes += (side.count - 1) * side.from, side.count = 1;
    box.simplify();
    box.sides[2] = box.sides[1], box.sides[1] = box.sides[0];
    box.for_runs([&](char*, const char* run) GPUSCAN_INLINE_LAMBDA {
      const int more = min(covering(bytes + size_t(run) % kCacheLine, kCacheLine), kMost - count);
      const char** to = lines + count;
      GPUSCAN_VECTORISED
      for (Index n = 0; n < more; ++n) to[n] = run + n * kCacheLine;
      count += more;
    });
  }

  void aim_at(const Tile& tile, Planes<Call>& planes, bool with_outputs) {
    while (cursor.next < cursor.end) cursor.advance();
    count = 0;
    planes.for_boxes(tile, typename Call::Inputs{}, *this);
    planes.for_boxes(tile, typename Call::Mask{}, *this);
    planes.for_boxes(tile, typename Call::Resets{}, *this);
    if (with_outputs) planes.for_boxes(tile, typename Call::Outputs{}, *this);
    for (int n = 0; n < kAtOnce; ++n) lines[count + n] = reinterpret_cast<char*>(lines);
    cursor = {lines, lines + count};
  }
};

}  // namespace gpuscan
