// A loop on a GPU. A thread walks one segment of one line, with its state in registers, while later
// tiles of its inputs are on their way to shared memory.
#pragma once
#include "rows.cuh"

namespace gpuscan {

struct OneLine {
  template <class T> using Scalar = T;
};

template <class Spec, class = typename Spec::Operands> struct Walker;

template <class Spec, class... Os> struct Walker<Spec, List<Os...>> : Stream<Spec, Os>... {
  using Loop = typename Spec::Loop;
  static constexpr int kChunk = Spec::kChunk, kStages = Spec::kStages;
  // Neighbouring warps share sectors of memory, which cost less if both reach them at the same time.
  static constexpr bool kKeepsInStep = Spec::kWarps > 1 && !Spec::kOffsets && !kHasRows<Spec>;

  const Lane<Spec>& lane;
  typename Loop::template State<OneLine> state;

  GPUSCAN_INLINE explicit Walker(const Lane<Spec>& lane) : Stream<Spec, Os>(lane)..., lane(lane) {}

  template <class O> GPUSCAN_INLINE Stream<Spec, O>& stream() { return *this; }

  // What the loop's functions see at position k of the chunk. It is its own Accessor.
  template <bool kUnrolled> struct At : OneLine {
    Walker& walker;
    const int k;

    GPUSCAN_INLINE At(Walker& walker, int k) : walker(walker), k(k) {}

    template <class Visit> GPUSCAN_INLINE void for_each_line(Visit visit) const { visit(*this); }
    template <class T> GPUSCAN_INLINE T& operator[](T& scalar) const { return scalar; }
    template <class O> GPUSCAN_INLINE typename O::Type read() const { return walker.stream<O>().template read<kUnrolled>(k); }
    template <class O> GPUSCAN_INLINE void write(typename O::Type x) const { walker.stream<O>().template write<kUnrolled>(k, x); }
  };

  // Positions `begin` to `end` of the chunk that starts at `first` in the tile.
  template <bool kUnrolled> GPUSCAN_INLINE void walk_chunk(Window window, int stage, int first, int begin, int end) {
    constexpr int kTogether = kUnrolled ? kChunk : 1;
    using Accessor = At<kUnrolled>;
    const int position = lane.origin + window.offset + first;
    (stream<Os>().template open<kUnrolled>(window, stage, first), ...);
    Loop::save(Accessor{*this, 0}, state);

    typename Loop::template Replayed<OneLine> before[Spec::kReplays ? kChunk : 1], replayed;
    if constexpr (Spec::kReplays) {
      Loop::restore(Accessor{*this, 0}, replayed);
#pragma unroll kTogether
      for (int n = begin; n < end; ++n) {
        const int k = Spec::kReverse ? n : begin + end - 1 - n;
        before[k] = replayed;
        Loop::replay(Accessor{*this, k}, lane.segment.at(position + k), replayed, replayed);
      }
    }
#pragma unroll kTogether
    for (int n = begin; n < end; ++n) {
      const int k = Spec::kReverse ? begin + end - 1 - n : n;
      Loop::step(Accessor{*this, k}, lane.segment.at(position + k), state, before[Spec::kReplays ? k : 0]);
    }
    (stream<Os>().template close<kUnrolled>(), ...);
  }

  GPUSCAN_INLINE void walk_tile(Window window, int stage) {
#pragma unroll 1
    for (int done = 0; done < Spec::kPositions; done += kChunk) {
      const int first = Spec::kReverse ? Spec::kPositions - kChunk - done : done;
      const int begin = max(window.begin - first, 0), end = min(window.end - first, kChunk);
      if constexpr (Spec::kUnrolls) {
        if (end - begin == kChunk) {
          walk_chunk<true>(window, stage, first, 0, kChunk);
          continue;
        }
      }
      if (begin < end) walk_chunk<false>(window, stage, first, begin, end);
    }
    (stream<Os>().flush(window), ...);
  }

  GPUSCAN_INLINE void walk() {
    Loop::start(At<false>{*this, 0}, lane.segment.at(0), state);
    const int tiles = lane.tiles();
    // A turn fetches one tile into the stage that the last turn emptied, and walks an earlier one.
    for (int fetched = 0, stage = 0; fetched < tiles + kStages - 1; ++fetched) {
      if (fetched < tiles) (stream<Os>().fetch(lane.window(fetched), stage), ...);
      end_group_of_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (fetched < kStages - 1) continue;
      await_groups_of_copies<kStages - 1>();
      kKeepsInStep ? __syncthreads() : __syncwarp();
      walk_tile(lane.window(fetched - (kStages - 1)), stage);
    }
    Loop::finish(At<false>{*this, 0}, lane.segment.at(0), state);
  }
};

template <class Spec>
__global__ __launch_bounds__(32 * Spec::kWarps, 1) void walk_lines(const __grid_constant__ LoopArguments<Spec> args, int) {
  const Index warp = Index(blockIdx.x) * Spec::kWarps + threadIdx.x / 32;
  if constexpr (Spec::kOffsets) await_previous_kernel();
  const Lane<Spec> lane(args, warp);
  if constexpr (Spec::kOffsets)
    if (args.bad_offsets().is_raised()) return poison(lane, typename Spec::Outputs{});
  Walker<Spec>(lane).walk();
}

template <class Spec> LoopArguments<Spec> loop_arguments(const Tensors<Spec>& tensors) {
  const View<Spec>& view = tensors.view;
  const Index row_groups = covering(view.rows.value, Spec::kSummedLines);
  Index slots = view.columns.value * row_groups * view.batches;
  // Lanes in one segment take their steps together, which is quicker and which partial sums need.
  if (slots > 32 || Spec::kSummedLines > 1) slots = covering(slots, kColumnLanes<Spec>) * kColumnLanes<Spec>;
  return {{tensors}, Divisor::of(row_groups), Divisor::of(slots), Divisor::of(view.segments),
          covering(slots * view.segments, kColumnLanes<Spec>)};
}

template <class Spec> Index scratch_bytes(const void* packed_geometry) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  if (loop_arguments<Spec>({view_of<Spec>(geometry, typename Spec::Operands{})}).warps > INT32_MAX) return -1;
  return kScratchBytes<Spec>;
}

template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const auto buffers = unpacked<typename Spec::Buffers>(packed_buffers);
  auto launcher = launcher_for<Spec>(loop_arguments(tensors_of<Spec>(geometry, buffers)), geometry, buffers);
  launcher.launch(walk_lines<Spec>, covering(launcher.args.warps, Spec::kWarps), 32 * Spec::kWarps, Spec::kWarps * Spec::kWarpBytes);
  return launcher.outcome();
}

}  // namespace gpuscan
