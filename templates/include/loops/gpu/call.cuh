// What both GPU kernels for loops need: a thread's place in the call, and the check of its offsets.
#pragma once
#include "../../gpu/bad_offsets.cuh"
#include "../../gpu/launcher.cuh"
#include "../place.h"

namespace gpuscan {

// One of a thread's tiles. Its segment may cover only part of it.
struct Window {
  int offset;      // from the thread's origin to this tile, in positions
  int begin, end;  // the segment's positions, counted within the tile
};

// The segment of a line that a thread walks.
template <class Spec> struct Assignment {
  const Tensors<Spec>& tensors;
  LineIndex line;
  bool exists;  // if not, it walks a line that does exist, and writes nothing
  Segment segment;

  template <class O> GPUSCAN_INLINE GlobalAccessor<Spec> global_at(int position) const {
    const Index row = O::kIndexing == Indexing::partial_sum ? line.row / Spec::kSummedLines : line.row;
    return {tensors, {line.batch, row, line.column}, segment.entry<Spec, O>(position)};
  }

  template <class O> GPUSCAN_INLINE char* address_at(int position) const {
    return reinterpret_cast<char*>(global_at<O>(position).template address<O>());
  }

  // So many of the operand's entries further along the line. With a 32-bit stride it is one instruction.
  template <class O, class Offset> GPUSCAN_INLINE char* moved(char* address, Offset entries) const {
    const typename Spec::Stride stride = tensors.view.strides[O::kIndex].position[0];
    return address + Index(stride) * (entries * Offset(sizeof(typename O::Type)));
  }
};

// A kernel's arguments begin with this.
template <class Spec> struct LoopCall {
  Tensors<Spec> tensors;
  char* scratch;
  Word tag;

  GPUSCAN_INLINE Signal bad_offsets() const { return {reinterpret_cast<Word*>(scratch), tag}; }
};

template <class Spec> constexpr Index kScratchBytes = Spec::kOffsets ? sizeof(Word) : 0;

// It also fills the tail.
template <class Spec, class Arguments> __global__ void check_offsets(const __grid_constant__ Arguments args, int) {
  let_next_kernel_start();
  const Index segments = args.tensors.view.segments;
  const auto* offsets = args.tensors.offsets();
  if (grid_thread() == 0 && have_bad_ends(args.tensors)) args.bad_offsets().raise();
  for (Index n = grid_thread(); n < segments; n += grid_threads())
    if (offsets[n] > offsets[n + 1]) args.bad_offsets().raise();
  zero_tail(args.tensors, grid_thread(), grid_threads(), typename Spec::Outputs{});
}

// In place of the walk. The segments of a line share its positions evenly.
template <class Spec, class O> GPUSCAN_INLINE void poison(const Assignment<Spec>& own) {
  if constexpr (kIsOutput<O> && O::kIndexing != Indexing::checkpoint) {
    const View<Spec>& view = own.tensors.view;
    const Index end = O::kLayout == Layout::per_line ? view.segments : view.length;
    for (Index position = own.segment.number; own.exists && position < end; position += view.segments) {
      auto* const element = reinterpret_cast<Component<O>*>(own.template address_at<O>(position));
#pragma unroll 1
      for (int n = 0; n < kComponents<typename O::Type>; ++n) element[n] = poisoned(Component<O>{});
    }
  }
}

template <class Spec, class... Os> GPUSCAN_INLINE void poison(const Assignment<Spec>& own, List<Os...>) { (poison<Spec, Os>(own), ...); }

// It has already enqueued the check of any offsets.
template <class Spec, class Arguments>
Launcher<Arguments> launcher_for(Arguments args, const typename Spec::Geometry& geometry, const typename Spec::Buffers& buffers) {
  Launcher<Arguments> launcher{args, cudaStream_t(buffers.stream)};
  launcher.use_scratch(buffers.scratch, buffers.tag, kScratchBytes<Spec>);
  if constexpr (Spec::kOffsets) {
    launcher.launch(check_offsets<Spec, Arguments>, 2 * geometry.multiprocessors, 256);
    launcher.starts_early = true;
  }
  return launcher;
}

}  // namespace gpuscan
