// Which entries of which line a thread holds, and how it joins them with those of other threads.
//
// A block takes kLines neighbouring rows within one segment. kLanes threads of a warp share each of
// those lines, and each *lane* holds kEntries neighbouring entries of every wide value.
#pragma once
#include "../../exponentials.h"
#include "../gpu/call.cuh"

namespace gpuscan {

template <class Spec> struct WideArguments : LoopCall<Spec> {
  Divisor row_groups, segments;  // the rows are counted in blocks
};

// nvcc acts so late on `#pragma unroll` of a long body, that it may have given up on the body's arrays.
template <int kCount, int kFirst = 0, class Visit> GPUSCAN_INLINE void unrolled(Visit visit) {
  if constexpr (kCount == 1) visit(kFirst);
  else unrolled<kCount / 2, kFirst>(visit), unrolled<kCount - kCount / 2, kFirst + kCount / 2>(visit);
}

// Of `kCount` values from `kFirst` on, in tree order. Those from `kEnd` on do not exist.
template <class Reducer, int kFirst, int kCount, int kEnd, class ValueAt> GPUSCAN_INLINE auto tree_total(ValueAt value_at) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kCount == 1) return value_at(kFirst);
  else if constexpr (kFirst + kHalf >= kEnd) return tree_total<Reducer, kFirst, kHalf, kEnd>(value_at);
  else return Reducer::of(tree_total<Reducer, kFirst, kHalf, kEnd>(value_at), tree_total<Reducer, kFirst + kHalf, kHalf, kEnd>(value_at));
}

template <class Spec> struct Thread : Assignment<Spec> {
  using Base = Assignment<Spec>;
  static constexpr int kLanes = Spec::kLanes, kWidth = Spec::kWidth, kWarpLines = 32 / kLanes;
  static constexpr int kThreads = Spec::kLines * kLanes, kWarps = kThreads / 32;
  static constexpr int kPaddedWidth = 2 * power_of_two_below(kWidth - 1), kEntries = kPaddedWidth / kLanes;
  // Entries exist or not in runs of this many.
  static constexpr int kRun = min(kEntries, kWidth & -kWidth);
  // Before and after the steps, each lane takes this many neighbouring positions of the tile.
  static constexpr int kOwn = max(Spec::kPositions / kLanes, 1);

  // A vector from shared memory takes half the time if pairs of threads read the same one. So the
  // lowest bit of a thread's number picks its line, and neighbours share entries; the next bits pick
  // the lane, and threads two apart share a line.
  static constexpr int kLaneStep = kWarpLines > 1 ? 2 : 1;
  static GPUSCAN_CONSTEXPR int bit_for_line(int bit) { return bit == 1 ? 1 : bit * kLanes; }

  const int warp = threadIdx.x / 32, lane = threadIdx.x / kLaneStep % kLanes;
  const int line_in_warp = threadIdx.x % kLaneStep + threadIdx.x % 32 / (kLaneStep * kLanes) * kLaneStep;
  const int line_in_block = warp * kWarpLines + line_in_warp;
  const int first_entry = lane * kEntries, first_own = lane * kOwn;
  int lines_in_block;  // those that exist
  Index first_row;

  GPUSCAN_INLINE explicit Thread(const WideArguments<Spec>& args) : Base{args.tensors} {
    const View<Spec>& view = args.tensors.view;
    unsigned rest = blockIdx.x;
    first_row = Index(args.row_groups.split(rest)) * Spec::kLines;
    this->segment = Segment::of(args.tensors, Spec::kOffsets ? args.segments.split(rest) : 0);
    const Index column = view.columns.split(rest);
    lines_in_block = min(view.rows.value - first_row, Index(Spec::kLines));
    this->exists = line_in_block < lines_in_block;
    this->line = {rest, first_row + min(line_in_block, lines_in_block - 1), column};
  }

  // For an operand that has one element for all the block's lines.
  template <class O> GPUSCAN_INLINE char* address_for_block() const {
    return Base{this->tensors, {this->line.batch, first_row, this->line.column}, true, this->segment}.template address_at<O>(0);
  }

  GPUSCAN_INLINE bool has_own_positions() const { return kLanes <= Spec::kPositions || lane < Spec::kPositions; }
  GPUSCAN_INLINE int thread_of(int other_lane) const { return threadIdx.x + (other_lane - lane) * kLaneStep; }

  // Entries beyond the width repeat the last ones, so that they stay as finite as those are.
  GPUSCAN_INLINE bool has_entry(int n) const { return kWidth == kPaddedWidth || first_entry + n / kRun * kRun < kWidth; }
  GPUSCAN_INLINE int entry(int n) const { return (has_entry(n) ? first_entry + n / kRun * kRun : kWidth - kRun) + n % kRun; }

  // Of the thread's own entries. It means nothing if the thread has none.
  template <class Reducer, class T> GPUSCAN_INLINE T own_total(Pack<T, kEntries> terms) const {
#pragma unroll
    for (int apart = 1; apart < kEntries; apart *= 2) {
#pragma unroll
      for (int n = 0; n < kEntries; n += 2 * apart)
        if (apart < kRun || has_entry(n + apart)) terms.at[n] = Reducer::of(terms.at[n], terms.at[n + apart]);
    }
    return terms.at[0];
  }

  // Of the whole wide dim, in every lane.
  template <class Reducer, class T> GPUSCAN_INLINE T total(const Pack<T, kEntries>& terms) const {
    T total = own_total<Reducer>(terms);
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      const T other = from_partner(total, bit * kLaneStep);
      if constexpr (kSame<Reducer, Sum> && kWidth == kPaddedWidth) {
        total = Sum::of(total, other);
      } else {
        const T lower = lane & bit ? other : total, upper = lane & bit ? total : other;
        total = ((lane | bit) & -bit) * kEntries < kWidth ? Reducer::of(lower, upper) : lower;
      }
    }
    return total;
  }

  // Sums each of kCount values over the warp's lines, in tree order. While it can, a round halves
  // what a thread holds, so that a sum costs about one shuffle. The thread is left with the sums from
  // `first_summed` on, at the front of `values`.
  // It takes only the rounds that join lines from kBit apart to less than kEnd apart.
  template <int kCount, int kBit = 1, int kEnd = kWarpLines, class T> GPUSCAN_INLINE void sum_over_lines(T* values) const {
    if constexpr (kBit < kEnd) {
      constexpr int kHalf = kCount / 2;
      const bool is_upper = line_in_warp & kBit;
      if constexpr (kCount == 1) values[0] += from_partner(values[0], bit_for_line(kBit));
#pragma unroll
      for (int n = 0; n < kHalf; ++n) {
        const T low = values[n], high = values[n + kHalf];
        values[n] = (is_upper ? high : low) + from_partner(is_upper ? low : high, bit_for_line(kBit));
      }
      sum_over_lines<max(kHalf, 1), 2 * kBit, kEnd>(values);
    }
  }

  template <int kCount, int kBit = 1> GPUSCAN_INLINE int first_summed() const {
    int first = 0;
#pragma unroll
    for (int bit = kBit; bit < kWarpLines; bit *= 2) first += line_in_warp & bit ? kCount * kBit / (2 * bit) : 0;
    return first;
  }
};

template <class T> GPUSCAN_INLINE bool has_nan(T value) { return value != value; }

// Notices a NaN among the values that it is shown. A multiply-add takes two floats at once, at a
// quarter of what comparing them costs. It may mistake infinities or huge values for a NaN.
struct NanWatch {
  float sum = 0, other_sum = 0, unpaired = 0;  // the sums take turns, so that neither waits for itself
  bool has_unpaired = false, is_found = false;

  template <class T> GPUSCAN_INLINE void show(T value) { is_found |= has_nan(value); }
  GPUSCAN_INLINE void show(float value) {
    if (has_unpaired) {
      const float next = math::multiply_add(unpaired, value, sum);
      sum = other_sum, other_sum = next;
    }
    unpaired = value, has_unpaired = !has_unpaired;
  }
  template <class T, int kCount> GPUSCAN_INLINE void show(const Pack<T, kCount>& values) {
    unrolled<kCount>([&](int n) GPUSCAN_INLINE_LAMBDA { show(values.at[n]); });
  }

  GPUSCAN_INLINE bool has_seen_nan_in_warp() const {
    return __any_sync(0xffffffffu, is_found | has_nan(sum + other_sum) | (has_unpaired && has_nan(unpaired)));
  }
};

}  // namespace gpuscan
