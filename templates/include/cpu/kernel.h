// A kernel as the runtime sees it, and the entry that hands a call over.
#pragma once
#include "loops.h"  // first, for its pragmas

#include "cursor.h"
#include "sweeps.h"

namespace gpuscan::cpu {

template <class Call> void fill_with_identity(Frame& frame, Index to, int count) {
  auto& states = States<Call>::of(frame);
  for (Index first = to; first < to + count; first += states.kLanes)
    in_lanes<States<Call>::kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { states.set(n, Elements<Call>::identity()); });
}

template <class Call> void copy(Frame& frame, Index to, Index from, int count) {
  auto& states = States<Call>::of(frame);
  Loops<Call>(frame).template at_least<States<Call>::kLanes>(count, States<Call>::kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
    states.set(to + n, states.get(from + n));
  });
}

template <class Call> void start(Frame& frame, const Tile& tile, Index to) {
  auto& states = States<Call>::of(frame);
  const Cursor<Call> cursor(frame, tile);
  for (int n = 0; n < tile.lines(); ++n) states.set(to + n, {Elements<Call>::initial(cursor.at(n))});
}

template <class Call> void lift(Frame& frame, const Tile& tile) {
  auto& states = States<Call>::of(frame);
  const Cursor<Call> cursor(frame, tile);
  Loops<Call>(frame).exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA { states.set(n, cursor.element(n)); });
  // What lies past the end of a line can reach only its total, or a trap in a user's own C++.
  if ((kScans<Call> && !Call::kHasCxx) || tile.start + tile.positions <= frame.length) return;
  for (Index first = 0, size = tile.size(); first < size; first += states.kLanes)
    in_lanes<States<Call>::kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA {
      states.set(n, Elements<Call>::or_identity(cursor.is_inside(n), states.get(n)));
    });
}

template <class Call> void finish(Frame& frame, const Tile& tile, Index results) {
  using E = Elements<Call>;
  const auto& states = States<Call>::of(frame);
  const Cursor<Call> cursor(frame, tile);
  Loops<Call>(frame).exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA {
    auto value = states.get(results + n).value;
    if constexpr (Call::kExclusive) value = E::before({value}, cursor.element(n), cursor.initial(n));
    E::store(cursor.at(n), value, Call::kReduce ? Position{} : cursor.position(n));
  });
}

template <class... Os>
constexpr OperandKind kKinds[] = {{sizeof(typename Os::Type), Os::kShift, Os::kRole, Os::kReach, !Os::kStaged}...};

template <class Call, class... Os> constexpr Kernel described(List<Os...>) {
  using S = States<Call>;
  constexpr int kFields = sizeof Call::kFieldSizes / sizeof(int) - !Call::kSegmented;
  Kernel kernel{sizeof...(Os), Call::kElementwise ? 0 : kFields, Call::kBatchRank, Call::kLengthRank, kKinds<Os...>,
                Call::kFieldSizes, Call::kReduce, Call::kReverse, Call::kExclusive, Call::kSegmented,
                Call::kElementwise, S::kTile, S::kLanes, S::kAreas};
  kernel.finish = finish<Call>;
  if constexpr (!Call::kElementwise) {
    kernel.fill_with_identity = fill_with_identity<Call>, kernel.copy = copy<Call>, kernel.lift = lift<Call>;
    kernel.sweep_up = Sweeps<Call>::up, kernel.combine = Sweeps<Call>::combine;
    if constexpr (kScans<Call>) kernel.sweep_down = Sweeps<Call>::down;
    if constexpr (Call::Initial::kSize > 0) kernel.start = start<Call>;
  }
  return kernel;
}

}  // namespace gpuscan::cpu

namespace gpuscan {

template <class Call> Index scratch_bytes(const void*) { return 0; }

template <class Call> const char* run(const void* packed_geometry, const void* packed_buffers) {
  static constexpr cpu::Kernel kKernel = cpu::described<Call>(typename Call::Operands{});
  const auto geometry = unpacked<typename Call::Geometry>(packed_geometry);
  auto buffers = unpacked<typename Call::Buffers>(packed_buffers);
  if constexpr (Call::kStaticMask) buffers.operands[Call::Operands::kSize - 1].data = const_cast<char*>(Call::kMaskBytes);
  const auto& runtime = *static_cast<const cpu::Runtime*>(geometry.runtime);
  const bool has_run = runtime.run(runtime, kKernel, geometry.results, geometry.segments, geometry.sizes, buffers.operands);
  return has_run ? nullptr : "out of memory";
}

}  // namespace gpuscan
