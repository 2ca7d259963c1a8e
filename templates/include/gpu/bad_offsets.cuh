// The host cannot be told of bad offsets without a sync. So one kernel of a call signals them to a
// later one, which writes results that nobody could take for real ones.
#pragma once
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

}  // namespace gpuscan
