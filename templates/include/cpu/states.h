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

// How large a tile is, and how many states a thread needs for it.
template <class Spec> struct StateCounts {
  static constexpr int kFields = sizeof Spec::kFieldSizes / sizeof(int) - !Spec::kSegmented;
  static constexpr int kTileBytes = 12 << 10;  // of states; a scan has three such in use
  static constexpr int kWidest = max(int(sizeof(StateOf<Spec>)), element_bytes(typename Spec::Operands{}) / 4);
  static constexpr int kTile = min(max(power_of_two_below(kTileBytes / kWidest), 8), kMaxElements);
  // A user's own C++ might trap on what lies past the end of a loop.
  static constexpr int kLanes = Spec::kHasCxx ? 1 : min(max(kTile / 16, 1), Spec::kVectorBytes > 16 ? 16 : 8);
  // A sweep also needs room for the prefixes through its lines, and the stack for 2^63 positions.
  static constexpr int kTree = kTile + kSpareLanes * kLanes, kSweep = kTree + kTile;
  static constexpr int kStackAt = 2 * kSweep + kScans<Spec> * 16 * kTree, kStack = max(18 * kTile, 140 * kLanes);
  static constexpr Areas kAreas{0, kSweep, 2 * kSweep, kStackAt, int(covering(kStackAt + kStack, kCacheLine) * kCacheLine)};
};

template <class Spec> struct States : StateCounts<Spec>, StateArrays<Spec, StateCounts<Spec>::kAreas.end> {
  static GPUSCAN_INLINE States& of(Frame& frame) { return *static_cast<States*>(frame.states); }
};

}  // namespace gpuscan::cpu
