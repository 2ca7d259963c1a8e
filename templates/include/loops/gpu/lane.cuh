// Which segment of which line a thread takes, and the tiles that it walks.
#pragma once
#include "call.cuh"

namespace gpuscan {

// The lanes of a warp lie along the columns. With partial sums they also lie along the rows.
template <class Spec> constexpr int kColumnLanes = 32 / Spec::kSummedLines;

template <class O> constexpr bool kIsRow = O::kLayout == Layout::along_positions;
template <class... Os> constexpr bool has_rows(List<Os...>) { return (... || kIsRow<Os>); }
template <class Spec> constexpr bool kHasRows = has_rows(typename Spec::Operands{});

template <class Spec> struct LoopArguments : LoopCall<Spec> {
  Divisor row_groups;         // the rows, counted in partial sums
  Divisor slots_per_segment;  // its columns x row_groups x batches, maybe with padding to whole warps
  Divisor segments;
  Index warps;
};

template <class Spec> struct Lane : Assignment<Spec> {
  using Base = Assignment<Spec>;
  using Base::exists, Base::line, Base::segment, Base::tensors;
  static constexpr int kPositions = Spec::kPositions;

  const int number = threadIdx.x % 32;
  unsigned char* const shared = gpuscan_shared + threadIdx.x / 32 * Spec::kWarpBytes;
  int phase;   // tiles begin this many positions before each multiple of their size
  int origin;  // the lowest position of its first tile

  GPUSCAN_INLINE Lane(const LoopArguments<Spec>& args, Index warp) : Base{args.tensors} {
    const View<Spec>& view = tensors.view;
    Index rest = warp * kColumnLanes<Spec> + number % kColumnLanes<Spec>, segment_number = 0;
    if constexpr (Spec::kOffsets) {
      // Rows of neighbouring segments share sectors, so their warps should run side by side.
      if (kHasRows<Spec> && args.slots_per_segment.value % kColumnLanes<Spec> == 0)
        segment_number = args.segments.split(warp), rest = warp * kColumnLanes<Spec> + number % kColumnLanes<Spec>;
      else segment_number = rest, rest = args.slots_per_segment.split(segment_number);
    }
    // Warps that run side by side should be neighbours in memory.
    if constexpr (kColumnLanes<Spec> == 1) line.row = args.row_groups.split(rest), line.column = view.columns.split(rest);
    else line.column = view.columns.split(rest), line.row = args.row_groups.split(rest);
    line.row = line.row * Spec::kSummedLines + number / kColumnLanes<Spec>;
    exists = (rest < view.batches) & (line.row < view.rows.value) & (segment_number < view.segments);
    line.batch = min(rest, view.batches - 1), line.row = min(line.row, view.rows.value - 1);
    segment = Segment::of(tensors, min(segment_number, view.segments - 1));
    phase = phase_of(typename Spec::Operands{});
    origin = tile_of(Spec::kReverse ? max(segment.end - 1, 0) : segment.begin) * kPositions - phase;
  }

  // Tiles of rows are quickest if they are aligned in memory, so each line shifts its own. Checkpoints,
  // partial sums and columns rule that out, since they need all lanes at the same position.
  template <class... Os> GPUSCAN_INLINE int phase_of(List<Os...>) const {
    constexpr bool kMayShift = Spec::kInterval == 0 && (... && (kIsRow<Os> || Os::kLayout == Layout::per_line));
    const size_t elements[] = {kIsRow<Os> ? size_t(this->template address_at<Os>(0)) / sizeof(typename Os::Type) : 0 ...};
    size_t last = 0;
    for (const size_t element : elements) last = element ? element : last;
    return kMayShift && tensors.view.length >= 2 * kPositions ? last % min(kPositions, 32) : 0;
  }

  GPUSCAN_INLINE int tile_of(int position) const { return unsigned(position + phase) / kPositions; }

  // The most that any lane of the warp has, since they move tiles together.
  GPUSCAN_INLINE int tiles() const {
    int count = segment.begin < segment.end ? tile_of(segment.end - 1) - tile_of(segment.begin) + 1 : 0;
    if constexpr (Spec::kOffsets || kHasRows<Spec>)
      for (int bit = 1; bit < 32; bit *= 2) count = max(count, int(__shfl_sync(0xffffffffu, count, number ^ bit)));
    return count;
  }

  GPUSCAN_INLINE Window window(int tile) const {
    const int offset = tile * (Spec::kReverse ? -kPositions : kPositions);
    auto within = [&](int position) { return min(max(position - origin - offset, 0), kPositions); };
    return {offset, within(segment.begin), within(segment.end)};
  }

  template <class O> GPUSCAN_INLINE char* first_address() const { return this->template address_at<O>(origin); }
};

}  // namespace gpuscan
