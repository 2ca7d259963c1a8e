// A thread's states, with each field in an array of its own so that loops over them vectorise.
#pragma once
#include "../elements.h"
#include "loops.h"

namespace gpuscan::cpu {

template <class Spec> struct States {
  using State = StateOf<Spec>;
  static constexpr int kTileBytes = 12 << 10;  // of states; a scan has three such in use
  static constexpr int kWidest = max(int(sizeof(State)), element_bytes(typename Spec::Operands{}) / 4);
  static constexpr int kTile = min(max(power_of_two_below(kTileBytes / kWidest), 8), kMaxElements);
  // A user's own C++ might trap on what lies past the end of a loop.
  static constexpr int kLanes = Spec::kHasCxx ? 1 : min(max(kTile / 16, 1), Spec::kVectorBytes > 16 ? 16 : 8);
  // A sweep also needs room for the prefixes through its lines, and the stack for 2^63 positions.
  static constexpr int kTree = kTile + kSpareLanes * kLanes, kSweep = kTree + kTile;
  static constexpr int kStackAt = 2 * kSweep + kScans<Spec> * 16 * kTree, kStack = max(18 * kTile, 140 * kLanes);
  static constexpr Areas kAreas{0, kSweep, 2 * kSweep, kStackAt, int(covering(kStackAt + kStack, kCacheLine) * kCacheLine)};

  typename Spec::template Fields<kAreas.end> fields;
  int restarts[Spec::kSegmented ? kAreas.end : 1];

  static GPUSCAN_INLINE States& of(Frame& frame) { return *static_cast<States*>(frame.states); }

  GPUSCAN_INLINE State get(Index n) const {
    if constexpr (Spec::kSegmented) return {fields.get(n), restarts[n]};
    else return {fields.get(n)};
  }

  GPUSCAN_INLINE void set(Index n, State state) {
    fields.set(n, state.value);
    if constexpr (Spec::kSegmented) restarts[n] = state.restarts;
  }
};

}  // namespace gpuscan::cpu
