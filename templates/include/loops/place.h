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
  bool in_lowest_segment, in_highest_segment;
};

struct Segment {
  Index number;
  int begin, end;
  bool is_lowest, is_highest;

  template <class Spec> static GPUSCAN_INLINE Segment of(const Tensors<Spec>& tensors, Index number) {
    if constexpr (!Spec::kOffsets) return {0, 0, int(tensors.view.length), true, true};
    const auto* offsets = tensors.offsets() + number;
    return {number, int(offsets[0]), int(offsets[1]), number == 0, number + 1 == tensors.view.segments};
  }

  GPUSCAN_INLINE Place at(int position) const { return {position, is_lowest, is_highest}; }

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
  constexpr int kReals = kRealsInAnEntry<Spec, O>;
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
