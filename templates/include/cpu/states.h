// A thread's states, with each field in an array of its own so that loops over them vectorise.
#pragma once
#include "../elements.h"
#include "loops.h"

namespace gpuscan::cpu {

template <class Spec, int kCount> struct StateArrays {
  using State = StateOf<Spec>;
  typename Spec::template Fields<kCount> fields;
  int restarts[Spec::kSegmented ? kCount : 1];

  GPUSCAN_INLINE State get(Index n) const {
    if constexpr (Spec::kSegmented) return {fields.get(n), restarts[n]};
    else return {fields.get(n)};
  }

  GPUSCAN_INLINE void set(Index n, State state) {
    fields.set(n, state.value);
    if constexpr (Spec::kSegmented) restarts[n] = state.restarts;
  }
};

// Whether a kernel has squares (square.h), and leaves too (line_leaves.h, column_leaves.h).
// backends/cpu/squares.py decides which operators suit them.
#ifdef __clang__
template <class Spec> constexpr bool kHasSquares = false;  // its code for squares is slower than its code for levels
#else
template <class Spec> constexpr bool kHasSquares = Spec::kSuitsSquares && Spec::kVectorBytes == 32;
#endif
template <class Spec> constexpr bool kHasLeaves = kHasSquares<Spec> && Spec::kSuitsLeaves;

// How large a tile is, and how many states a thread needs for it.
template <class Spec> struct StateCounts {
  static constexpr int kFields = sizeof Spec::kFieldSizes / sizeof(int) - !Spec::kSegmented;
  // Without leaves a scan has three copies of a tile's states in the first-level cache, and with them about one.
  static constexpr int kTileBytes = (kHasLeaves<Spec> ? 32 : 12) << 10;  // of states
  static constexpr int kMaxTile = kHasLeaves<Spec> ? kMaxElements : kMaxElements / 2;
  static constexpr int kWidest = max(int(sizeof(StateOf<Spec>)), element_bytes(typename Spec::Operands{}) / 4);
  static constexpr int kTile = min(max(power_of_two_below(kTileBytes / kWidest), 8), kMaxTile);
  // A user's own C++ might trap on what lies past the end of a loop.
  static constexpr int kLanes = Spec::kHasCxx ? 1 : min(max(kTile / 16, 1), Spec::kVectorBytes > 16 ? 16 : 8);
  static_assert(!kHasSquares<Spec> || kLanes == 16, "squares are stored whole, in the spare lanes");
  static constexpr int kLargestTile = kHasLeaves<Spec> ? kColumnLeafPositions * kTile : kTile;
  // A sweep also needs room for the prefixes through its lines, and the stack for 2^63 positions.
  static constexpr int kSpare = kSpareLanes * kLanes, kSweep = 2 * kLargestTile + kSpare;
  static constexpr int kStackAt = 2 * kSweep + kScans<Spec> * 16 * (kTile + kSpare);
  static constexpr int kStack = max((kHasLeaves<Spec> ? 40 : 18) * kTile, 140 * kLanes);
  static constexpr Areas kAreas{0, kSweep, 2 * kSweep, kStackAt, int(covering(kStackAt + kStack, kCacheLine) * kCacheLine)};
};

template <class Spec> struct States : StateCounts<Spec>, StateArrays<Spec, StateCounts<Spec>::kAreas.end> {
  static GPUSCAN_INLINE States& of(Frame& frame) { return *static_cast<States*>(frame.states); }
};

}  // namespace gpuscan::cpu
