// The kernel in front of a walk. It says which segment each leaf is in, and sorts neighbouring segments
// by length: the threads of a warp wait for the longest of theirs, and those of a block keep its place.
#pragma once
#include "stored_nodes.cuh"

namespace gpuscan {

constexpr int kSortedTogether = 256;
constexpr int kBytesPrefetchedFirst = 8 << 20;

// What a thread needs to begin on a segment, in one load.
struct alignas(8) SegmentJob {
  enum : uint16_t { kHasLeaves = 2 * kLeaf, kIsBad };
  int begin;
  uint16_t length;  // or one of those two
  uint16_t rank;    // its segment's number, among those that were sorted together
};

// A segment's positions, or the tail's. If the offsets are bad, it has a negative size.
template <class Spec> GPUSCAN_INLINE Range range_of(const Tensors<Spec>& tensors, Index segment) {
  const View<Spec>& view = tensors.view;
  const Word begin = tensors.offsets()[segment], end = segment < view.segments ? tensors.offsets()[segment + 1] : view.length;
  return begin <= end && end <= Word(view.length) ? Range{int(begin), int(end)} : Range{0, -1};
}

// A segment answers for the places of leaves that begin in it. Several threads may share it.
template <class Spec>
GPUSCAN_INLINE void write_owners(const WalkArguments<Spec>& args, int segment, Range range, int thread, int threads) {
  for (int leaf = range.leaves().begin / kLeaf + thread; Index(leaf) * kLeaf < range.end; leaf += threads)
    args.owners()[leaf] = range.holds(leaf * kLeaf, kLeaf) ? segment : -1;
}

// A counting sort. Segments with leaves come first, and then the others from the longest down.
struct Sorting {
  static constexpr int kLengthsInAClass = 4, kClasses = 2 * kLeaf / kLengthsInAClass + 2;
  static constexpr int kLong = 16 * kLeaf;  // the whole block writes the owners of a longer segment
  unsigned counts[kClasses], long_count;
  int long_segments[kSortedTogether];
  Range long_ranges[kSortedTogether];
};

// Memory would otherwise be idle until the walk begins. Each thread asks for a cache line.
template <class Spec, class... Os> GPUSCAN_INLINE void prefetch_start(const Tensors<Spec>& tensors, List<Os...>) {
  const Index at = grid_thread() * 128;
  auto prefetch = [&](const void* data, Index bytes) { if (at < min(bytes, kBytesPrefetchedFirst)) prefetch_to_l2(static_cast<const char*>(data) + at); };
  (prefetch(tensors.template pointer<Os>(), Os::kLayout == Layout::direct ? tensors.view.strides[Os::kIndex].extent * sizeof(typename Os::Type) : 0), ...);
}

template <class Spec> __global__ void list_jobs(const __grid_constant__ WalkArguments<Spec> args, int) {
  let_next_kernel_start();
  auto& sorting = *reinterpret_cast<Sorting*>(gpuscan_shared);
  const Index segment = grid_thread(), first = segment - threadIdx.x;
  const bool exists = segment < args.segments.value;
  const Range range = exists ? range_of(args.tensors, segment) : Range{};
  if constexpr (!Spec::kOrder) prefetch_start(args.tensors, typename Spec::Inputs{});
  for (Index n = grid_thread(); n < args.owners_at / 16; n += grid_threads()) reinterpret_cast<Bytes<16>*>(args.scratch)[n] = {};
  if (first >= args.segments.value) return;

  if (threadIdx.x < Sorting::kClasses) sorting.counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) sorting.long_count = 0;
  __syncthreads();
  const bool has_leaves = range.leaves().size() > 0;
  const int own_class = has_leaves ? 0 : Sorting::kClasses - 1 - (range.size() + Sorting::kLengthsInAClass - 1) / Sorting::kLengthsInAClass;
  unsigned place = exists ? atomicAdd(sorting.counts + own_class, 1u) : 0;
  if (range.size() > Sorting::kLong) {
    const unsigned n = atomicAdd(&sorting.long_count, 1u);
    sorting.long_segments[n] = segment, sorting.long_ranges[n] = range;
  } else {
    write_owners(args, segment, range, 0, 1);
  }
  __syncthreads();
  for (int earlier = 0; earlier < own_class; ++earlier) place += sorting.counts[earlier];
  const int length = range.size() < 0 ? SegmentJob::kIsBad : has_leaves ? SegmentJob::kHasLeaves : range.size();
  if (exists) args.jobs()[first + place] = {range.begin, uint16_t(length), uint16_t(threadIdx.x)};
  for (unsigned n = 0; n < sorting.long_count; ++n)
    write_owners(args, sorting.long_segments[n], sorting.long_ranges[n], threadIdx.x, kSortedTogether);
}

}  // namespace gpuscan
