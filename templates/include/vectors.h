// Types that tell a GPU's compiler how wide a load or a store may be.
#pragma once
#include "numbers.h"

namespace gpuscan {

// The widest move that suits so many bytes. Every element in a GPU's memory is aligned to it.
GPUSCAN_CONSTEXPR int alignment_of(int bytes) { return min(bytes & -bytes, 16); }

// Moves in one instruction, unless it holds a wide or odd Pack.
template <class T, int kCount> struct alignas(alignment_of(sizeof(T) * kCount)) Vector {
  T at[kCount];
};

// On a GPU, in as few instructions as the element's alignment allows.
#ifdef __CUDA_ARCH__
template <class T> GPUSCAN_INLINE T load_element(const void* from) {
  const Vector<T, 1> element = *static_cast<const Vector<T, 1>*>(from);
  return element.at[0];
}
template <class T> GPUSCAN_INLINE void store_element(void* to, T value) { *static_cast<Vector<T, 1>*>(to) = {value}; }
#else
template <class T> GPUSCAN_INLINE T load_element(const void* from) { return *static_cast<const T*>(from); }
template <class T> GPUSCAN_INLINE void store_element(void* to, T value) { *static_cast<T*>(to) = value; }
#endif

}  // namespace gpuscan
