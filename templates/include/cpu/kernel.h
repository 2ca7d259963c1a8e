// A kernel as the runtime sees it, and the entry that hands a call over.
#pragma once
#include "loops.h"  // first, for its pragmas

#include "column_leaves.h"
#include "cursor.h"
#include "line_leaves.h"
#include "sweeps.h"

namespace gpuscan::cpu {

template <class Spec> void fill_with_identity(Frame& frame, Index to, int count) {
  auto& states = States<Spec>::of(frame);
  for (Index first = to; first < to + count; first += states.kLanes)
    in_lanes<States<Spec>::kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA { states.set(n, Elements<Spec>::identity()); });
}

template <class Spec> void copy(Frame& frame, Index to, Index from, int count) {
  auto& states = States<Spec>::of(frame);
  Loops<Spec>(frame).template at_least<States<Spec>::kLanes>(count, States<Spec>::kLanes, [&](Index n) GPUSCAN_INLINE_LAMBDA {
    states.set(to + n, states.get(from + n));
  });
}

template <class Spec> void start(Frame& frame, const Tile& tile, Index to) {
  auto& states = States<Spec>::of(frame);
  const Cursor<Spec> cursor(frame, tile);
  for (int n = 0; n < tile.lines(); ++n) states.set(to + n, {Elements<Spec>::initial(cursor.at(n))});
}

template <class Spec> void lift(Frame& frame, const Tile& tile) {
  auto& states = States<Spec>::of(frame);
  const Cursor<Spec> cursor(frame, tile);
  Loops<Spec>(frame).exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA { states.set(n, cursor.element(cursor.at(n))); });
  // What lies past the end of a line can reach only its total, or a trap in a user's own C++.
  if ((kScans<Spec> && !Spec::kHasCxx) || tile.start + tile.positions <= frame.length) return;
  for (Index first = 0, size = tile.size(); first < size; first += states.kLanes)
    in_lanes<States<Spec>::kLanes>(first, [&](Index n) GPUSCAN_INLINE_LAMBDA {
      states.set(n, Elements<Spec>::or_identity(cursor.is_inside(cursor.at(n)), states.get(n)));
    });
}

template <class Spec> void finish(Frame& frame, const Tile& tile, Index results) {
  const auto& states = States<Spec>::of(frame);
  const Cursor<Spec> cursor(frame, tile);
  Loops<Spec>(frame).exactly(tile.size(), [&](unsigned n) GPUSCAN_INLINE_LAMBDA { cursor.finish(cursor.at(n), states.get(results + n)); });
}

template <class... Os>
constexpr OperandKind kKinds[] = {{sizeof(typename Os::Type), Os::kShift, Os::kRole, Os::kIndexing, !Os::kStaged}...};

template <class Spec, class Kind> constexpr Leaves described_leaves() {
  // Padding comes after all of a scan's results, so only a reduction must replace it with the identity.
  Leaves found{Kind::kPositions, Kind::kWidth, Kind::template lift<false>, Kind::template lift<!kScans<Spec>>};
  if constexpr (kScans<Spec>) found.finish = Kind::finish;
  return found;
}

template <class Spec, class... Os> constexpr Kernel described(List<Os...>) {
  using S = States<Spec>;
  Kernel kernel{sizeof...(Os), Spec::kElementwise ? 0 : S::kFields, Spec::kBatchRank, Spec::kLengthRank, kKinds<Os...>,
                Spec::kFieldSizes, Spec::kReduce, Spec::kReverse, Spec::kExclusive, Spec::kSegmented,
                Spec::kElementwise, Spec::kNumbersSegments, S::kTile, S::kLargestTile, S::kLanes, S::kAreas};
  kernel.finish = finish<Spec>;
  if constexpr (!Spec::kElementwise) {
    kernel.fill_with_identity = fill_with_identity<Spec>, kernel.copy = copy<Spec>, kernel.lift = lift<Spec>;
    kernel.sweep_up = Sweeps<Spec>::up, kernel.combine = Sweeps<Spec>::combine;
    if constexpr (kScans<Spec>) kernel.sweep_down = Sweeps<Spec>::down;
    if constexpr (Spec::Initial::kSize > 0) kernel.start = start<Spec>;
    if constexpr (kHasLeaves<Spec>) {
      kernel.line_leaves = described_leaves<Spec, LineLeaves<Spec>>();
      kernel.column_leaves = described_leaves<Spec, ColumnLeaves<Spec>>();
    }
  }
  return kernel;
}

}  // namespace gpuscan::cpu

namespace gpuscan {

template <class Spec> Index scratch_bytes(const void*) { return 0; }

template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  static constexpr cpu::Kernel kKernel = cpu::described<Spec>(typename Spec::Operands{});
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  auto buffers = unpacked<typename Spec::Buffers>(packed_buffers);
  if constexpr (Spec::kStaticMask) buffers.operands[Spec::Operands::kSize - 1].data = const_cast<char*>(Spec::kMaskBytes);
  const auto& runtime = *static_cast<const cpu::Runtime*>(geometry.runtime);
  const bool has_run = runtime.run(runtime, kKernel, geometry.results, geometry.segments, geometry.sizes, buffers.operands);
  return has_run ? nullptr : "out of memory";
}

}  // namespace gpuscan
