// A block's float16 inputs, widened beforehand. Every processor with AVX2 widens eight in one instruction,
// but GCC does not use it when it vectorises, and `Half::value` takes a dozen.
#pragma once
#include "cursor.h"
#include "shuffles.h"

namespace gpuscan::cpu {

template <class O> constexpr bool kIsFloat16Input = O::kStaged && O::kRole == Role::inputs && kSame<typename O::Type, Half>;

template <class... Os> constexpr bool has_float16_input(List<Os...>) { return (kIsFloat16Input<Os> || ...); }

template <class Spec, int kCount, class = typename Spec::Operands> class Float16Inputs;

template <class Spec, int kCount, class... Os> class Float16Inputs<Spec, kCount, List<Os...>> {
  using At = typename Cursor<Spec>::At;
  float values[sizeof...(Os)][kCount];

  // `Vector` is a parameter only so that clang checks the assembly where it is used, and not in every kernel.
  template <class O, class Vector = Floats> GPUSCAN_INLINE void widen_block(const At& first) {
    if constexpr (kIsFloat16Input<O>) {
      const auto* packed = reinterpret_cast<const Half(*)[8]>(first.template buffer<O>() + first.index());
#pragma GCC unroll 8
      for (int n = 0; n < kCount / 8; ++n) {
        Vector widened;
        asm("vcvtph2ps %1, %0" : "=x"(widened) : "m"(packed[n]));
        memcpy(&values[O::kIndex][8 * n], &widened, sizeof widened);
      }
    }
  }

 public:
  GPUSCAN_INLINE explicit Float16Inputs(const At& first) { (widen_block<Os>(first), ...); }

  // The Accessor of the block's element `n`.
  struct Element : At {
    const Float16Inputs& block;
    int n;

    template <class O> GPUSCAN_INLINE auto read() const {
      if constexpr (kIsFloat16Input<O>) return block.values[O::kIndex][n];
      else return At::template read<O>();
    }
  };

  GPUSCAN_INLINE Element at(const At& element, int n) const { return {element, *this, n}; }
};

}  // namespace gpuscan::cpu
