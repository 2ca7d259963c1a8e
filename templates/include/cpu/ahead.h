// Asks for the next tile's memory a little at a time, from within the loops that work on this one.
// Asked for all at once, it would stall the core just as reading it would.
#pragma once
#include "planes.h"

namespace gpuscan {

// One operand's part of a tile, as runs of memory an even distance apart.
struct Runs {
  Index lowest, bytes, count = 1, stride = 0;
  const char* current = nullptr;
  Index left = 0;

  Runs() = default;

  GPUSCAN_OUTLINED Runs(Box box, int size) : lowest(0), bytes(size) {
    for (Box::Side& side : box.sides)
      if (side.from < 0) lowest += (side.count - 1) * side.from, side.from = -side.from;
    for (int pass = 0; pass < 2; ++pass)
      for (Box::Side& side : box.sides)
        if (side.from < bytes + kCacheLine) bytes += (side.count - 1) * side.from, side.count = 1;
    for (const Box::Side& side : box.sides)
      if (side.count > count) count = side.count, stride = side.from;
  }
};

template <class Call, class = typename Call::Operands> class Ahead;

template <class Call, class... Os> class Ahead<Call, List<Os...>> {
  template <class O> static constexpr bool kIsWanted = O::kStaged && O::kRole != Role::static_mask;
  // A scan passes over its tile four times, and a reduction twice.
  static constexpr int kPasses = Call::kElementwise ? 1 : kScans<Call> ? 4 : 2;

  Runs runs[sizeof...(Os)];

 public:
  static constexpr int kPace = 64;  // the elements that a loop takes for each `advance`

  // A loop keeps a copy of this in registers.
  struct Cursor {
    const char *next[sizeof...(Os)], *end[sizeof...(Os)];
  } cursor{};

  Ahead(const Planes<Call>& planes, const Tile& whole) {
    ((kIsWanted<Os> ? void(runs[Os::kIndex] = {planes.template box<Os>(whole), sizeof(typename Os::Type)}) : void()), ...);
  }

  GPUSCAN_INLINE void aim_at(const Planes<Call>& planes, const Tile& tile) {
    ((kIsWanted<Os> ? aim(Os::kIndex, planes.template address<Os>(tile)) : void()), ...);
  }

  GPUSCAN_INLINE void advance(Cursor& own) { (advance<Os>(own.next[Os::kIndex], own.end[Os::kIndex]), ...); }

 private:
  GPUSCAN_INLINE void aim(int n, const char* first) {
    runs[n].left = runs[n].count - 1;
    cursor.next[n] = runs[n].current = first + runs[n].lowest;
    cursor.end[n] = runs[n].current + runs[n].bytes;
  }

  // Once through, it goes over its last run again, which costs nothing.
  template <class O> GPUSCAN_INLINE void advance(const char*& next, const char*& end) {
    if constexpr (kIsWanted<O>) {
      constexpr int kBytes = kPace / kPasses * sizeof(typename O::Type);
#pragma GCC unroll 16
      for (int at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch(next + at, 0, 2);
      if (__builtin_expect((next += kBytes) < end, true)) return;
      Runs& own = runs[O::kIndex];
      __builtin_prefetch(end - 1, 0, 2);
      own.current += own.left-- > 0 ? own.stride : 0;
      next = own.current, end = next + own.bytes;
    }
  }
};

}  // namespace gpuscan
