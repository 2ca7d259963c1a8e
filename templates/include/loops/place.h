// What a loop's kernels have in common, on either device. A loop runs once for each segment of each
// line, and without offsets a line is one segment.
//
// Checkpoints lie at fixed positions of the line, whatever the tile and the device: one for each
// aligned run of kInterval positions that a segment touches. It holds the state with which the
// forward loop entered that run.
#pragma once
#include "../functions.h"
#include "../unpack.h"

namespace gpuscan {

// Where a step is.
struct Place {
  int index;
  bool in_lowest_segment, in_highest_segment, is_in_tail;
};

struct Segment {
  Index number;
  int begin, end;
  int tail;  // where the segment really ends, if it takes the tail along
  bool is_lowest, is_highest;  // last, since nvcc may keep a struct with inner padding in local memory

  template <class Spec> static GPUSCAN_INLINE Segment of(const Tensors<Spec>& tensors, Index number) {
    if constexpr (!Spec::kOffsets) return {0, 0, int(tensors.view.length), int(tensors.view.length), true, true};
    const auto* offsets = tensors.offsets() + number;
    const bool is_highest = number + 1 == tensors.view.segments;
    const int end = Spec::kWalksTail && is_highest ? tensors.view.length : offsets[1];
    return {number, int(offsets[0]), end, int(offsets[1]), number == 0, is_highest};
  }

  GPUSCAN_INLINE Place at(int position) const { return {position, is_lowest, is_highest, position >= tail}; }

  // Which of an operand's entries along the line belongs to a position of this segment. Neighbouring
  // segments may share a run of positions, so each one's checkpoints are moved up by its number.
  template <class Spec, class O> GPUSCAN_INLINE Index entry(int position) const {
    if constexpr (O::kIndexing == Indexing::checkpoint) return position / Spec::kInterval + number;
    else if constexpr (O::kIndexing == Indexing::segment) return number;
    else return O::kLayout == Layout::per_line ? 0 : position;
  }

  // An output for the whole line comes from the segment that the loop reaches last.
  template <class Spec, class O> GPUSCAN_INLINE bool writes() const {
    return O::kIndexing != Indexing::line || (Spec::kReverse ? is_lowest : is_highest);
  }
};

template <class O> constexpr bool kIsOutput = O::kRole == Role::outputs;
template <class O> constexpr bool kIsInput = !kIsOutput<O> && O::kRole != Role::offsets;

// No step is taken in the tail, so its outputs are set to 0. The caller takes every `step`-th from `first`.
template <class Spec, class O> GPUSCAN_INLINE void zero_tail(const Tensors<Spec>& tensors, Index first, Index step) {
  if constexpr (!Spec::kWalksTail && (O::kIndexing == Indexing::own || O::kIndexing == Indexing::partial_sum)) {
    const View<Spec>& view = tensors.view;
    const Index begin = tensors.offsets()[view.segments], lines = view.batches * view.rows.value * view.columns.value;
    if (Word(begin) >= Word(view.length)) return;
    const Divisor positions = Divisor::of(view.length - begin);
    const bool lines_are_contiguous = view.strides[O::kIndex].position[0] == 1;
    for (Index n = first; n < lines * positions.value; n += step) {
      Index rest = n, position = lines_are_contiguous ? positions.split(rest) : 0;
      const Index column = view.columns.split(rest), row = view.rows.split(rest);
      if (!lines_are_contiguous) position = positions.split(rest);
      const LineIndex line{rest, O::kIndexing == Indexing::own ? row : row / Spec::kSummedLines, column};
      memset(GlobalAccessor<Spec>{tensors, line, begin + position}.template address<O>(), 0, sizeof(typename O::Type));
    }
  }
}

template <class Spec, class... Os> GPUSCAN_INLINE void zero_tail(const Tensors<Spec>& tensors, Index first, Index step, List<Os...>) {
  if constexpr (Spec::kOffsets) (zero_tail<Spec, Os>(tensors, first, step), ...);
}

// The positions that share one of the operand's entries.
template <class Spec, class O> constexpr int kPositionsPerEntry = O::kIndexing == Indexing::checkpoint ? Spec::kInterval : 1;

template <class T> GPUSCAN_INLINE T* components_of(T& element) { return &element; }
template <class T, int kCount> GPUSCAN_INLINE T* components_of(Pack<T, kCount>& element) { return element.at; }
template <class T> constexpr int kComponents = sizeof(T) / sizeof(typename ComponentOf<T>::Type);

// What a device holds a value in, for all the lines that step together.
template <class Lines, class T> using Scalar = typename Lines::template Scalar<T>;
template <class Lines, class T> using Wide = typename Lines::template Wide<T>;

template <class Spec, class O> constexpr int kRealsInAnEntry = Spec::kRealsInAnEntry[O::kIndex];
template <class Spec, class O> constexpr bool kIsWide = kRealsInAnEntry<Spec, O> > 0;

// Where one entry of a wide component lies in the operand's element.
template <class Spec, class O> GPUSCAN_INLINE int place_of(int component, int entry) {
  constexpr int kReals = max(kRealsInAnEntry<Spec, O>, 1);  // it is compiled for other operands too
  return (component / kReals * Spec::kWidth + entry) * kReals + component % kReals;
}

// The reductions of a wide dim. Every device joins the entries in tree order.
struct Sum {
  template <class T> static GPUSCAN_INLINE T of(T a, T b) { return a + b; }
};
struct Maximum {
  template <class T> static GPUSCAN_INLINE T of(T a, T b) { return math::maximum(a, b); }
};
struct Minimum {
  template <class T> static GPUSCAN_INLINE T of(T a, T b) { return math::minimum(a, b); }
};

// The components of an operand, and the type that they are added up in.
template <class O> using Component = typename ComponentOf<typename O::Type>::Type;
template <class O> using Widened = Either<kIs16BitFloat<Component<O>>, float, Component<O>>;

}  // namespace gpuscan
