// Two neighbouring elements of up to 16 bits, moved as one word. A shift and a mask then both widen them
// and deinterleave them, which would otherwise take shuffles across a vector's halves.
#pragma once
#include "cursor.h"
#include "float16_inputs.h"
#include "states.h"

namespace gpuscan::cpu {

template <class Spec> class Pairs {
  using E = Elements<Spec>;
  using State = StateOf<Spec>;
  using At = typename Cursor<Spec>::At;
  template <class O> using Bits = Either<sizeof(typename O::Type) == 2, uint16_t, uint8_t>;
  template <class O> struct __attribute__((packed, may_alias)) Pair {
    Either<sizeof(typename O::Type) == 2, uint32_t, uint16_t> bits;
  };

  // The Accessor of a pair's even or odd element. The even one's results are buffered, and the odd one writes both.
  template <bool kIsOdd> struct Element : At {
    unsigned pair;
    uint32_t* even_results;  // for each operand

    template <class O> static constexpr int kBitOffset = kIsOdd * 8 * sizeof(typename O::Type);
    template <class O> GPUSCAN_INLINE auto& word() const { return reinterpret_cast<Pair<O>*>(At::template buffer<O>())[pair]; }

    template <class O> GPUSCAN_INLINE typename O::Type read() const {
      if constexpr (O::kStaged) return bit_cast<typename O::Type>(Bits<O>(word<O>().bits >> kBitOffset<O>));
      else return At::template read<O>();
    }

    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const {
      if constexpr (!O::kStaged) At::template write<O>(value);
      else if constexpr (kIsOdd) word<O>().bits = even_results[O::kIndex] | uint32_t(bit_cast<Bits<O>>(value)) << kBitOffset<O>;
      else even_results[O::kIndex] = bit_cast<Bits<O>>(value);
    }
  };

  template <bool kIsOdd> static GPUSCAN_INLINE Element<kIsOdd> element_of(const Cursor<Spec>& cursor, unsigned pair, uint32_t* even_results = nullptr) {
    return {cursor.in_only_column(2 * pair + kIsOdd), pair, even_results};
  }

 public:
  // The flags that offsets make are not read in pairs, and float16 has a quicker way to be widened.
  static constexpr bool kAreUsed = kElementSizes<Spec>.largest == 2 && Spec::kFieldSizes[0] == 4 && !Spec::kOffsets &&
                                   !has_float16_input(typename Spec::Operands{});

  template <bool kIsPadded> static GPUSCAN_INLINE State total(const Cursor<Spec>& cursor, unsigned pair) {
    return E::combine(cursor.template element_or_identity<kIsPadded>(element_of<false>(cursor, pair)),
                      cursor.template element_or_identity<kIsPadded>(element_of<true>(cursor, pair)));
  }

  // From the pair's two prefixes. Its even element is lifted again, so its state need not be stored.
  static GPUSCAN_INLINE void finish(const Cursor<Spec>& cursor, unsigned pair, State exclusive, State inclusive) {
    uint32_t even_results[Spec::Operands::kSize];
    const State middle = E::combine(exclusive, cursor.element(element_of<false>(cursor, pair)));
    cursor.finish(element_of<false>(cursor, pair, even_results), Spec::kExclusive ? exclusive : middle);
    cursor.finish(element_of<true>(cursor, pair, even_results), Spec::kExclusive ? middle : inclusive);
  }
};

}  // namespace gpuscan::cpu
