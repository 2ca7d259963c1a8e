// The kernels in front of and behind the tiles, where segments are given by offsets.
#pragma once
#include "segment_numbers.cuh"
#include "summaries.cuh"

namespace gpuscan {

// For a scan: one flag bit a position, so that the work of a tile does not depend on how long its
// segments are. A thread takes kEach segments. Where they are short, several can share an atomic.
// If the formula needs them, each segment's number is written at its two ends; the rest stay unset.
template <class Spec, int kEach>
__global__ void mark_segments(const __grid_constant__ Arguments<Spec> args, int) {
  let_next_kernel_start();
  const Index length = args.tensors.view.length, segments = args.tensors.view.segments;
  const auto* offsets = args.tensors.offsets();
  auto* flags = args.template in_scratch<unsigned>(args.marks_at);
  auto* numbers = args.template in_scratch<int>(args.numbers_at);
  // The last segment must also know where it ends.
  if (const Word tail = offsets[segments]; !Spec::kReverse && grid_thread() == 0 && tail < Word(length))
    atomicOr(flags + tail / 32, 1u << tail % 32);
  for (Index first = grid_thread() * kEach; first < segments; first += grid_threads() * kEach) {
    Index bounds[kEach + 1];
#pragma unroll
    for (int i = 0; i <= kEach; ++i) bounds[i] = offsets[min(first + i, segments)];
    Word word = 0;
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Word begin = bounds[i], end = bounds[i + 1], start = Spec::kReverse ? length - end : begin;
      if (begin > end || end > Word(length)) {
        args.bad_offsets().raise();
      } else if (begin < end) {
        if (bits && start / 32 != word) atomicOr(flags + word, bits), bits = 0;
        word = start / 32, bits |= 1u << start % 32;
        if constexpr (Spec::kNumbersSegments) numbers[start] = numbers[start + (end - begin) - 1] = first + i;
      }
    }
    if (bits) atomicOr(flags + word, bits);
  }
}

// For a reduction or a transform: the segment in which each step of tiles begins. A warp takes a step.
template <class Spec> __global__ void mark_steps(const __grid_constant__ Arguments<Spec> args, int) {
  let_next_kernel_start();
  const Index steps = args.steps.value, segments = args.tensors.view.segments;
  for (Index step = grid_thread() / 32; step <= steps; step += grid_threads() / 32) {
    Word found = step == 0 ? 0 : segments;
    if (step > 0 && step < steps)
      found = segment_at<32>(step * Spec::Shape::kPositions, args.tensors.offsets(), 0, segments + 1);
    if (threadIdx.x % 32 == 0)
      args.template in_scratch<SegmentMark>(args.marks_at)[step] = {unsigned(found), found >> 32};
  }
}

// The segments that crowded tiles have passed over. They are empty, unless the offsets are bad;
// returns whether this block is the last, and they were.
template <class Spec> GPUSCAN_INLINE bool fill_empty_segments(const Arguments<Spec>& args) {
  const auto* offsets = args.tensors.offsets();
  for_results(args.tensors, args.tensors.view.segments, grid_thread(), grid_threads(), [&](GlobalAccessor<Spec> result) {
    const Index begin = offsets[result.position], end = offsets[result.position + 1];
    if (begin == end) store_segment(args, result, Spec::Operator::identity(), true);
    if (begin > end) args.bad_offsets().raise();
  });
  __threadfence();
  __syncthreads();
  const bool is_last = __syncthreads_or(threadIdx.x == 0 && args.empties_left().arrive() == gridDim.x);
  __threadfence();
  return is_last && args.bad_offsets().is_raised();
}

// A scan's results in the tail. To ask of every element whether it lies there would cost the tiles 10%.
template <class Spec> GPUSCAN_INLINE void finish_tail(const Tensors<Spec>& tensors) {
  const Index covered = tensors.offsets()[tensors.view.segments];
  if (covered == tensors.view.length) return;
  for_results(tensors, tensors.view.length - covered, grid_thread(), grid_threads(), [&](GlobalAccessor<Spec> result) {
    Position at{result.position += covered};
    at.is_in_tail = true;
    Elements<Spec>::store(result, Spec::Operator::identity(), at);
  });
}

// It has work only for bad offsets, for very many empty segments, or for a scan's tail.
template <class Spec>
__global__ void finish_segments(const __grid_constant__ Arguments<Spec> args, int) {
  const bool has_bad_ends = have_bad_ends(args.tensors);
  Index first = grid_thread(), step = grid_threads();
  await_previous_kernel();
  if (!Spec::kScan && !has_bad_ends && args.empties_left().is_raised()) {
    if constexpr (!Spec::kScan)
      if (!fill_empty_segments(args)) return;
    first = threadIdx.x, step = blockDim.x;
  } else if (!has_bad_ends && !args.bad_offsets().is_raised()) {
    if constexpr (Spec::kScan && Spec::kRestartsAtOffsets) finish_tail(args.tensors);
    return;
  }
  poison_results(args.tensors, first, step);
}

}  // namespace gpuscan
