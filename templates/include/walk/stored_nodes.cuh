// The upper part of the tree, for long segments. A *leaf* is an aligned run of kLeaf positions that lies
// within one segment. Each has a thread, which stores its total in scratch memory. Above the leaves, a
// stored node has four children, and whichever thread stores the last of them joins them. So no thread
// waits for another, and the order of combining does not depend on which one is last.
#pragma once
#include "../gpu/bad_offsets.cuh"
#include "strip.cuh"

namespace gpuscan {

struct SegmentJob;

template <class Spec> struct WalkArguments {
  Tensors<Spec> tensors;
  Divisor strips, leaves, segments;  // in a row, and along a line; the segments count the tail too
  // Where strips are few, 2^sharing_bits threads finish a leaf's positions in turn, so that stores coalesce.
  int sharing_bits;
  Divisor shares;  // so many for each leaf
  Index leaf_blocks, segment_blocks;
  Index nodes;  // that a line has room for
  Index counters_at, owners_at, jobs_at, nodes_at, scratch_bytes;  // in bytes from the start of the scratch
  char* scratch;
  Word tag;

  GPUSCAN_INLINE Signal bad_offsets() const { return {reinterpret_cast<Word*>(scratch), tag}; }
  GPUSCAN_INLINE Signal has_leaves() const { return {reinterpret_cast<Word*>(scratch) + 1, tag}; }
  // For each place that a leaf could have, its segment, or -1. With bad offsets it may hold anything.
  GPUSCAN_INLINE int* owners() const { return reinterpret_cast<int*>(scratch + owners_at); }
  GPUSCAN_INLINE SegmentJob* jobs() const { return reinterpret_cast<SegmentJob*>(scratch + jobs_at); }
};

// Those of one strip. They lie level by level, and those of a row's strips side by side.
template <class Spec, int kWidth> struct StoredNodes {
  using Totals = States<Spec, kWidth>;
  const WalkArguments<Spec>& args;
  const Index row, strip;  // the rows of all batches count

  GPUSCAN_INLINE Index place(int level, int first) const {
    const Index leaves = 4 * args.leaves.value, below = (leaves - (leaves >> 2 * level)) / 3 + level;
    return (row * args.nodes + below + (first / kLeaf >> 2 * level)) * args.strips.value + strip;
  }

  GPUSCAN_INLINE void* address(int level, int first) const { return args.scratch + args.nodes_at + place(level, first) * sizeof(Totals); }
  GPUSCAN_INLINE Totals load(int level, int first) const { return load_element<Totals>(address(level, first)); }
  GPUSCAN_INLINE void store(int level, int first, Totals totals) const { store_element(address(level, first), totals); }

  // The total of any aligned power of two of positions within a segment's leaves.
  GPUSCAN_INLINE Totals node(int first, int count) const {
    const int level = (31 - __clz(count / kLeaf)) / 2;
    return count == kLeaf << 2 * level ? load(level, first) : pair(level, first);
  }

  // Stores a leaf's total, and joins what it completes. Returns whether that was the last of the segment's.
  GPUSCAN_INLINE bool add(Totals totals, int first, Range leaves) const {
    for (int level = 0;; ++level) {
      store(level, first, totals);
      const int count = kLeaf << 2 * level, parent = first & -(4u * count);
      if (count > leaves.size() / 4 || !leaves.holds(parent, 4 * count)) return completes(0, leaves.begin, count, leaves.size());
      if (!completes(level + 1, parent, 1, 4)) return false;
      totals = pair(level, first = parent).then(pair(level, parent + 2 * count));
    }
  }

 private:
  GPUSCAN_INLINE Totals pair(int level, int first) const { return load(level, first).then(load(level, first + (kLeaf << 2 * level))); }

  // A node's counter counts its children. Leaves have none, so that of a segment's first counts its positions.
  GPUSCAN_INLINE bool completes(int level, int first, unsigned share, unsigned whole) const {
    if (share == whole) return true;
    __threadfence();
    unsigned* const counter = reinterpret_cast<unsigned*>(args.scratch + args.counters_at) + place(level, first);
    if (atomicAdd(counter, share) + share != whole) return false;
    __threadfence();
    return true;
  }
};

}  // namespace gpuscan
