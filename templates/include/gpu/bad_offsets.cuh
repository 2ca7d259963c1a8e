// The host cannot be told of bad offsets without a sync. So one kernel of a call signals them to a
// later one, which writes results that nobody could take for real ones.
#pragma once
#include "../view.h"
#include "hardware.cuh"

namespace gpuscan {

// From one kernel of a call to a later one. It carries the call's tag, so it needs no clearing.
struct Signal {
  Word* word;
  Word tag;

  GPUSCAN_INLINE void raise() const { *word = tag << 32; }
  GPUSCAN_INLINE bool is_raised() const { return *static_cast<volatile Word*>(word) >> 32 == tag; }
  // How many have arrived since it was raised, this caller included.
  GPUSCAN_INLINE unsigned arrive() const { return unsigned(atomicAdd(word, Word(1))) + 1; }
};

template <class T> GPUSCAN_INLINE T poisoned(T) {
  if constexpr (kIsFloat<T>) return cast<T>(not_a_number());
  else return T(Word(1) << (8 * sizeof(T) - 1));
}

template <class T, int kCount> GPUSCAN_INLINE Pack<T, kCount> poisoned(Pack<T, kCount> element) {
  for (T& component : element.at) component = poisoned(component);
  return element;
}

template <class Spec, class O> GPUSCAN_INLINE void write_poison(GlobalAccessor<Spec> result) {
  const View<Spec>& view = result.tensors.view;
  const Index entries = O::kBySegment ? view.segments : view.results.value;
  // Not through any order: if that is bad too, it may not reach every result.
  for (; result.position < entries; result.position += view.results.value)
    result.template line_address<O>()[result.position * view.strides[O::kIndex].position[0]] = poisoned(typename O::Type{});
}

template <class Spec, class... Os> GPUSCAN_INLINE void write_poison(GlobalAccessor<Spec> result, List<Os...>) {
  (write_poison<Spec, Os>(result), ...);
}

// Visits the first `entries` positions of every line.
template <class Spec, class Visit>
GPUSCAN_INLINE void for_results(const Tensors<Spec>& tensors, Index entries, Index first, Index step, Visit visit) {
  const View<Spec>& view = tensors.view;
  const Divisor along = Divisor::of(entries);
  const Index count = view.batches * view.rows.value * entries * view.columns.value;
  for (Index n = first; n < count; n += step) {
    Index rest = n;
    const Index column = view.columns.split(rest), position = along.split(rest);
    const Index row = view.rows.split(rest);
    visit(GlobalAccessor<Spec>{tensors, {rest, row, column}, position});
  }
}

template <class Spec> GPUSCAN_INLINE void poison_results(const Tensors<Spec>& tensors, Index first, Index step) {
  for_results(tensors, tensors.view.results.value, first, step,
              [](GlobalAccessor<Spec> result) { write_poison(result, typename Spec::Outputs{}); });
}

template <class Spec> GPUSCAN_INLINE bool have_bad_ends(const Tensors<Spec>& tensors) {
  return (tensors.offsets()[0] != 0) | (tensors.offsets()[tensors.view.segments] > tensors.view.length);
}

}  // namespace gpuscan
