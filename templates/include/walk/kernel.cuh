// A reduction or a transform by offsets, where segments are mostly short and lines lie side by side.
// A thread walks one segment of a few columns, and a transform's thread then reads them again from the
// cache. That needs no shared memory and no barriers. The leaves of a long segment get threads of their own.
#pragma once
#include "../gpu/launcher.cuh"
#include "../unpack.h"
#include "jobs.cuh"
#include "total.cuh"

#define GPUSCAN_WALK_KERNEL __global__ __launch_bounds__(kWalkThreads, Spec::kBlocksPerSm)

namespace gpuscan {

constexpr int kWalkThreads = 128;
constexpr int kMostPrefetched = 32;  // positions; with more, all the threads' would not fit in L2

// What a thread takes: one leaf or segment of one strip.
template <class Spec, int kWidth> struct Job {
  const WalkArguments<Spec>& args;
  Index row;  // those of all batches count
  const Index strip;
  const int number;

  GPUSCAN_INLINE Job(const WalkArguments<Spec>& args, Index thread, const Divisor& along)
      : args(args), row(thread), strip(args.strips.split(row)), number(along.split(row)) {}

  GPUSCAN_INLINE bool exists() const { return row < args.tensors.view.batches * args.tensors.view.rows.value; }
  GPUSCAN_INLINE StoredNodes<Spec, kWidth> stored() const { return {args, row, strip}; }

  GPUSCAN_INLINE Strip<Spec, kWidth> in_segment(int segment) const {
    LineIndex line{row, 0, strip * kWidth};
    if (row > 0) line.row = args.tensors.view.rows.split(line.batch);
    return {args.tensors, line, segment};
  }

  // Each cache line is asked for by one of the threads that will read it.
  GPUSCAN_INLINE void prefetch(const Strip<Spec, kWidth>& own, Range range) const {
    constexpr int kSharing = max(128 / kWidth / element_bytes(typename Spec::Inputs{}), 1);
    const int end = min(range.end, range.begin + kMostPrefetched);
    const int positions_in_a_line = args.strips.value < kSharing ? kSharing / unsigned(args.strips.value) : 1;
#pragma unroll 1
    for (int position = range.begin + unsigned(strip) % kSharing * positions_in_a_line; position < end; position += kSharing)
      own.prefetch(position);
  }
};

template <class Spec, int kWidth> GPUSCAN_WALK_KERNEL void walk_segments(const __grid_constant__ WalkArguments<Spec> args, int) {
  // The two kinds of block take turns, since there are often no leaves at all. Those of leaves are mostly
  // fewer, so the threads that join long segments are not the last to end.
  const Index turns = min(args.leaf_blocks, args.segment_blocks);
  const bool takes_turns = blockIdx.x < 2 * turns;
  bool has_leaf = takes_turns ? blockIdx.x % 2 : args.leaf_blocks > turns;
  const Index block = takes_turns ? blockIdx.x / 2 : blockIdx.x - turns;
  const Job<Spec, kWidth> job(args, block * kWalkThreads + threadIdx.x, has_leaf ? args.leaves : args.segments);
  await_previous_kernel(), let_next_kernel_start();
  if (!job.exists()) return;

  const int leaf = job.number * kLeaf, tail = args.tensors.view.segments;
  int segment;
  Range range;
  if (has_leaf) {
    segment = args.owners()[job.number];
    if (!Spec::kTotals || unsigned(segment) >= unsigned(tail)) return;
    range = range_of(args.tensors, segment);
    if (!range.holds(leaf, kLeaf)) return;
  } else {
    const SegmentJob listed = args.jobs()[job.number];
    segment = (job.number & -kSortedTogether) + listed.rank, range = {listed.begin, listed.begin + listed.length};
    if (listed.length == SegmentJob::kIsBad) return args.bad_offsets().raise();
    if (Spec::kReduce && segment == tail) return;
    if (listed.length == SegmentJob::kHasLeaves) {
      if (Spec::kTransform && job.strip == 0) args.has_leaves().raise();
      if (Spec::kTotals && segment != tail) return;  // the thread that completes its leaves takes it
      range = range_of(args.tensors, segment);
    }
  }

  const Range leaves = range.leaves();
  const Strip<Spec, kWidth> strip = job.in_segment(segment);
  auto total = States<Spec, kWidth>::identity();
  if constexpr (Spec::kTotals) {
    // First any leaf, and then the segment. It is a loop so that the walk is compiled once.
#pragma unroll 1
    for (; segment != tail; has_leaf = false) {
      const Range walked = has_leaf ? Range{leaf, leaf + kLeaf} : range;
      if (Spec::kPrefetches) job.prefetch(strip, walked);
      // Only a line's first segment is combined onto the identity.
      Walk<Spec, kWidth> walk{strip, walked, has_leaf || range.begin > 0};
      total = walk.totalled(job.stored(), has_leaf ? Range{} : leaves);
      if (!has_leaf) break;
      if (!job.stored().add(total, leaf, leaves)) return;
    }
    if (segment != tail) strip.store_totals(total);
    if (Spec::kTransform && leaves.size() > 0) job.stored().store(0, leaves.begin, total);
  }
  if constexpr (Spec::kTransform) {
#pragma unroll 1
    for (Range rest = range; rest.size() > 0; rest.begin = leaves.end) {
      const bool is_before_leaves = leaves.size() > 0 && rest.begin < leaves.end;
      strip.finish(total, {rest.begin, is_before_leaves ? leaves.begin : rest.end});
      if (!is_before_leaves) break;
    }
  }
}

// It reports bad offsets, or else finishes a transform's leaves. It goes backwards, since what was read
// last is still in L2.
template <class Spec, int kWidth> GPUSCAN_WALK_KERNEL void finish_leaves(const __grid_constant__ WalkArguments<Spec> args, int) {
  const View<Spec>& view = args.tensors.view;
  const bool has_bad_ends = have_bad_ends(args.tensors);
  await_previous_kernel();
  if (has_bad_ends || args.bad_offsets().is_raised()) return poison_results(args.tensors, grid_thread(), grid_threads());
  if constexpr (Spec::kTransform) {
    if (!args.has_leaves().is_raised()) return;
    const int sharing_bits = args.sharing_bits;
    const Divisor& shares = args.shares;
    const Index threads = view.batches * view.rows.value * shares.value * args.strips.value;
    for (Index thread = threads - grid_threads() + grid_thread(); thread >= 0; thread -= grid_threads()) {
      const Job<Spec, kWidth> job(args, thread, shares);
      const int segment = args.owners()[job.number >> sharing_bits], leaf = (job.number >> sharing_bits) * kLeaf;
      if (segment < 0) continue;
      auto total = States<Spec, kWidth>::identity();
      if constexpr (Spec::kTotals) total = job.stored().load(0, range_of(args.tensors, segment).leaves().begin);
      const int step = 1 << sharing_bits;
      job.in_segment(segment).finish(total, {leaf + job.number % step, leaf + kLeaf}, step);
    }
  }
}

template <class Spec, int kWidth> WalkArguments<Spec> walk_arguments(const Tensors<Spec>& tensors) {
  const View<Spec>& view = tensors.view;
  const Index strips = view.columns.value / kWidth, rows = view.batches * view.rows.value, leaves = covering(max(view.length, 1), kLeaf);
  WalkArguments<Spec> args{tensors, Divisor::of(strips), Divisor::of(leaves), Divisor::of(view.segments + 1)};
  args.sharing_bits = strips < 16 ? 3 : 0;
  args.shares = Divisor::of(leaves << args.sharing_bits);
  const bool may_have_leaves = view.length >= kLeaf;
  args.leaf_blocks = may_have_leaves ? covering(rows * leaves * strips, kWalkThreads) : 0;
  args.segment_blocks = covering(rows * args.segments.value * strips, kWalkThreads);
  const int levels = (63 - __builtin_clzll(leaves)) / 2 + 1;
  args.nodes = Spec::kTotals && may_have_leaves ? 4 * leaves / 3 + levels : 0;  // with room to round at each level
  auto after = [](Index at, Index bytes) { return covering(at + bytes, 128) * 128; };
  args.counters_at = after(0, 2 * sizeof(Word));
  args.owners_at = after(args.counters_at, rows * args.nodes * strips * sizeof(unsigned));
  args.jobs_at = after(args.owners_at, leaves * sizeof(int));
  args.nodes_at = after(args.jobs_at, args.segments.value * sizeof(SegmentJob));
  args.scratch_bytes = after(args.nodes_at, rows * args.nodes * strips * sizeof(States<Spec, kWidth>));
  return args;
}

// Whether every vector would be whole and aligned.
template <class Spec, class O> bool suits_vectors(const Tensors<Spec>& tensors) {
  const auto& strides = tensors.view.strides[O::kIndex];
  if (!O::kDense) return strides.column[0] == 0;
  Index steps = strides.row | strides.position[0] | tensors.view.columns.value;
  for (const Index step : strides.batch) steps |= step;
  const size_t address = size_t(tensors.operands[O::kIndex].data);
  return strides.column[0] == 1 && steps % Spec::kWidth == 0 && address % alignment_of(Spec::kWidth * sizeof(typename O::Type)) == 0;
}

template <class Spec, int kWidth>
const char* launch_walk(const Tensors<Spec>& tensors, const typename Spec::Geometry& geometry, const typename Spec::Buffers& buffers) {
  Launcher<WalkArguments<Spec>> launcher{walk_arguments<Spec, kWidth>(tensors), cudaStream_t(buffers.stream)};
  const WalkArguments<Spec>& args = launcher.args;
  launcher.use_scratch(buffers.scratch, buffers.tag, 0);  // list_jobs clears what needs it
  const Index sorting_blocks = max(covering(args.segments.value, kSortedTogether), 2 * geometry.multiprocessors);
  launcher.launch(list_jobs<Spec>, sorting_blocks, kSortedTogether, sizeof(Sorting));
  launcher.starts_early = true;
  launcher.launch(walk_segments<Spec, kWidth>, args.leaf_blocks + args.segment_blocks, kWalkThreads);
  launcher.starts_early = true;
  launcher.launch(finish_leaves<Spec, kWidth>, geometry.multiprocessors * (Spec::kTransform ? 2 * Spec::kBlocksPerSm : 2), kWalkThreads);
  return launcher.outcome();
}

// Single columns need the most blocks and the most scratch.
template <class Spec> Index scratch_bytes(const void* packed_geometry) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const auto args = walk_arguments<Spec, 1>({view_of<Spec>(geometry, typename Spec::Operands{})});
  return args.leaf_blocks + args.segment_blocks <= INT32_MAX ? args.scratch_bytes : -1;
}

template <class Spec, class... Os> bool all_suit_vectors(const Tensors<Spec>& tensors, List<Os...>) {
  return (suits_vectors<Spec, Os>(tensors) && ...);
}

// Addresses are known only now, so the library has a kernel for single columns too.
template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const auto buffers = unpacked<typename Spec::Buffers>(packed_buffers);
  const auto tensors = tensors_of<Spec>(geometry, buffers);
  if (all_suit_vectors(tensors, typename Spec::Operands{})) return launch_walk<Spec, Spec::kWidth>(tensors, geometry, buffers);
  return launch_walk<Spec, 1>(tensors, geometry, buffers);
}

}  // namespace gpuscan
