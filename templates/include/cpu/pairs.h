// Two neighbouring elements of up to 16 bits, moved as one word. A shift and a mask then both widen them
// and part the even ones from the odd, which would otherwise take shuffles across a vector's halves.
#pragma once
#include "cursor.h"
#include "float16_inputs.h"
#include "states.h"

namespace gpuscan::cpu {

template <class Spec> class Pairs {
  using E = Elements<Spec>;
  using State = StateOf<Spec>;
  using At = typename Cursor<Spec>::At;
  template <class O> using Single = Either<sizeof(typename O::Type) == 2, uint16_t, uint8_t>;
  template <class O> struct __attribute__((packed, may_alias)) Pair {
    Either<sizeof(typename O::Type) == 2, uint32_t, uint16_t> bits;
  };

  // The Accessor of a pair's even or odd element. The even one's results wait, and the odd one writes both.
  template <bool kIsOdd> struct Member : At {
    unsigned pair;
    uint32_t* waiting;  // for each operand

    template <class O> static constexpr int kShift = kIsOdd * 8 * sizeof(typename O::Type);
    template <class O> GPUSCAN_INLINE auto& word() const { return reinterpret_cast<Pair<O>*>(At::template buffer<O>())[pair]; }

    template <class O> GPUSCAN_INLINE typename O::Type read() const {
      if constexpr (O::kStaged) return bit_cast<typename O::Type>(Single<O>(word<O>().bits >> kShift<O>));
      else return At::template read<O>();
    }

    template <class O> GPUSCAN_INLINE void write(typename O::Type value) const {
      if constexpr (!O::kStaged) At::template write<O>(value);
      else if constexpr (kIsOdd) word<O>().bits = waiting[O::kIndex] | uint32_t(bit_cast<Single<O>>(value)) << kShift<O>;
      else waiting[O::kIndex] = bit_cast<Single<O>>(value);
    }
  };

  template <bool kIsOdd> static GPUSCAN_INLINE Member<kIsOdd> member(const Cursor<Spec>& cursor, unsigned pair, uint32_t* waiting = nullptr) {
    return {cursor.in_only_column(2 * pair + kIsOdd), pair, waiting};
  }

 public:
  // The flags that offsets make are not read in pairs, and float16 has a quicker way to be widened.
  static constexpr bool kAreUsed = kElementSizes<Spec>.largest == 2 && Spec::kFieldSizes[0] == 4 && !Spec::kOffsets &&
                                   !has_float16_input(typename Spec::Operands{});

  static GPUSCAN_INLINE State total(const Cursor<Spec>& cursor, unsigned pair) {
    return E::combine(cursor.element(member<false>(cursor, pair)), cursor.element(member<true>(cursor, pair)));
  }

  // From the pair's two prefixes. Its even element is lifted again, which is quicker than keeping its state.
  static GPUSCAN_INLINE void finish(const Cursor<Spec>& cursor, unsigned pair, State exclusive, State inclusive) {
    uint32_t waiting[Spec::Operands::kSize];
    const State middle = E::combine(exclusive, cursor.element(member<false>(cursor, pair)));
    cursor.finish(member<false>(cursor, pair, waiting), Spec::kExclusive ? exclusive : middle);
    cursor.finish(member<true>(cursor, pair, waiting), Spec::kExclusive ? middle : inclusive);
  }
};

}  // namespace gpuscan::cpu
