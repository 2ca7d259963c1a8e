// A strip is the kWidth neighbouring columns that one thread takes. It reads and writes them as vectors,
// straight from global memory, and has a state for each.
#pragma once
#include "../elements.h"
#include "../gpu/hardware.cuh"

namespace gpuscan {

constexpr int kLeaf = 64;  // see stored_nodes.cuh

struct Range {
  int begin, end;

  GPUSCAN_INLINE int size() const { return end - begin; }
  GPUSCAN_INLINE bool holds(int first, int count) const { return first >= begin && end - first >= count; }
  // The part that is made of leaves. Its size is negative if it lies strictly within one.
  GPUSCAN_INLINE Range leaves() const { return {(begin + kLeaf - 1) & -kLeaf, end & -kLeaf}; }
};

template <class Spec, int kWidth> struct States {
  using Operator = typename Spec::Operator;
  typename Operator::Value at[kWidth];

  template <class Make> static GPUSCAN_INLINE States of(Make make) {
    States states;
#pragma unroll
    for (int column = 0; column < kWidth; ++column) states.at[column] = make(column);
    return states;
  }

  static GPUSCAN_INLINE States identity() {
    return of([](int) { return Operator::identity(); });
  }

  GPUSCAN_INLINE States then(const States& later) const {
    return of([&](int column) { return Operator::combine(at[column], later.at[column]); });
  }
};

// One operand's elements at one position. An operand that is not dense is the same in every column.
template <class O, int kWidth> struct Held {
  static constexpr int kCount = O::kDense ? kWidth : 1;
  Vector<typename O::Type, kCount> elements;
};

template <class O> struct Start {
  typename O::Type* address;
};

template <class Spec, int kWidth, class = typename Spec::Operands> struct Strip;

template <class Spec, int kWidth, class... Os> struct Strip<Spec, kWidth, List<Os...>> : Start<Os>... {
  using E = Elements<Spec>;
  using Totals = States<Spec, kWidth>;

  // All the operands at one position.
  struct Slice : Held<Os, kWidth>... {
    Position at;

    template <class O> GPUSCAN_INLINE auto& of() { return static_cast<Held<O, kWidth>&>(*this).elements; }
  };

  // The Accessor of one column of it.
  struct Column {
    Slice& slice;
    const int column;

    template <class O> GPUSCAN_INLINE auto& element() const { return slice.template of<O>().at[O::kDense ? column : 0]; }
    template <class O> GPUSCAN_INLINE typename O::Type read() const { return element<O>(); }
    template <class O> GPUSCAN_INLINE typename O::Type look_up(int) const { return element<O>(); }
    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const { element<O>() = value; }
  };

  const Tensors<Spec>& tensors;
  const bool is_tail;
  Slice constants;  // has the operands that are the same throughout the segment

  GPUSCAN_INLINE Strip(const Tensors<Spec>& tensors, LineIndex line, int segment)
      : Start<Os>{tensors.template pointer<Os>() + line.column * tensors.view.strides[Os::kIndex].column[0]}...,
        tensors(tensors),
        is_tail(Spec::kTransform && segment == tensors.view.segments) {
    if (line.batch | line.row) ((Start<Os>::address += tensors.view.template line_offset<Os>({line.batch, line.row, 0})), ...);
    constants.at = Position::in_segment(segment);
    (load_constant<Os>(line), ...);
  }

  GPUSCAN_INLINE Slice load(int position) const {
    Slice slice = constants;
    slice.at.index = tensors.view.in_memory(position);
    (load<Os, kMoves<Os>>(slice, slice.at.index), ...);
    return slice;
  }

  GPUSCAN_INLINE void prefetch(int position) const {
    const int index = tensors.view.in_memory(position);
    ((kMoves<Os> ? prefetch_to_l2(address<Os>(index)) : void()), ...);
  }

  GPUSCAN_INLINE Totals lift(int position) const {
    Slice slice = load(position);
    return Totals::of([&](int column) { return E::masked(Column{slice, column}, slice.at); });
  }

  // A reduction's results, or the totals that a transform saves.
  GPUSCAN_INLINE void store_totals(const Totals& totals) const {
    Slice slice = constants;
#pragma unroll
    for (int column = 0; column < kWidth; ++column) {
      Column accessor{slice, column};
      if constexpr (Spec::kReduce) E::store(accessor, totals.at[column]);
      else Spec::Operator::store_totals(accessor, totals.at[column]);
    }
    (store<Os, Layout::per_line>(slice, constants.at.segment), ...);
  }

  // A transform's results, for every `step`-th position in a range of the segment.
  GPUSCAN_INLINE void finish(const Totals& totals, Range range, int step = 1) const {
    decltype(summary(totals, 0)) summaries[kWidth];
#pragma unroll
    for (int column = 0; column < kWidth; ++column) summaries[column] = summary(totals, column);
    int position = range.begin;
#pragma unroll 1
    for (; is_tail && position < range.end; position += step) finish<1, true>(summaries, position, step);
#pragma unroll 1
    for (; position + (Spec::kBatch - 1) * step < range.end; position += Spec::kBatch * step)
      finish<Spec::kBatch, false>(summaries, position, step);
    if constexpr (Spec::kBatch > 4)
      if (position + 3 * step < range.end) finish<4, false>(summaries, position, step), position += 4 * step;
#pragma unroll 1
    for (; position < range.end; position += step) finish<1, false>(summaries, position, step);
  }

 private:
  template <class O> static constexpr bool kIsRead = O::kRole < Role::offsets || O::kRole == Role::scalars;
  template <class O> static constexpr bool kMoves = kIsRead<O> && O::kLayout == Layout::direct;

  GPUSCAN_INLINE auto summary(const Totals& totals, int column) const {
    Slice slice = constants;
    Column accessor{slice, column};
    if constexpr (Spec::kElementwise) return totals.at[column];
    else return Spec::Operator::summarise(accessor, slice.at, totals.at[column]);
  }

  // The loads come first, since the compiler must assume that a store could change what they read.
  template <int kCount, bool kIsTail, class Summary> GPUSCAN_INLINE void finish(const Summary (&summaries)[kWidth], int first, int step) const {
    Slice slices[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) slices[n] = load(first + n * step);
#pragma unroll
    for (Slice& slice : slices) {
      slice.at.is_in_tail = kIsTail;
#pragma unroll
      for (int column = 0; column < kWidth; ++column) E::store(Column{slice, column}, summaries[column], slice.at);
      (store<Os, Layout::direct>(slice, slice.at.index), ...);
    }
  }

  // With a 32-bit stride in bytes, it is one instruction.
  template <class O> GPUSCAN_INLINE char* address(int entry) const {
    const int stride = tensors.view.strides[O::kIndex].position[0] * sizeof(typename O::Type);
    return reinterpret_cast<char*>(Start<O>::address) + Index(entry) * stride;
  }

  template <class O, bool kIsWanted> GPUSCAN_INLINE void load(Slice& slice, int entry) const {
    if constexpr (kIsWanted) slice.template of<O>() = load_element<decltype(Held<O, kWidth>::elements)>(address<O>(entry));
  }

  template <class O> GPUSCAN_INLINE void load_constant(LineIndex line) {
    constants.template of<O>() = {};
    if constexpr (O::kBySegment) {
      if (!is_tail) load<O, kIsRead<O>>(constants, constants.at.segment);
    } else if constexpr (kIsRead<O> && !kMoves<O>) {
      if constexpr (O::kDense) load<O, true>(constants, 0);
      else constants.template of<O>().at[0] = GlobalAccessor<Spec>{tensors, line, 0}.template read<O>();  // maybe by value
    }
  }

  template <class O, Layout kLayout> GPUSCAN_INLINE void store(Slice& slice, int entry) const {
    if constexpr (O::kRole == Role::outputs && O::kLayout == kLayout) store_element(address<O>(entry), slice.template of<O>());
  }
};

}  // namespace gpuscan
