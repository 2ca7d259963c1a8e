// Load, combine and store for one call: masks, segments and initial values wrapped round the
// operator. A Place is anything with read<Operand>(), look_up<Operand>(entry) and write<Operand>(value).
#pragma once
#include "view.h"

namespace gpuscan {

template <class Value, bool kSegmented> struct Running {
  Value value;
};

template <class Value> struct Running<Value, true> {
  Value value;
  int restarts;  // a segment begins somewhere in what this covers
};

template <class Call> struct Elements {
  using Operator = typename Call::Operator;
  using Value = typename Operator::Value;
  using State = Running<Value, Call::kSegmented>;

  static GPUSCAN_INLINE State identity() { return {Operator::identity()}; }

  static GPUSCAN_INLINE State combine(State a, State b) {
    const Value both = Operator::combine(a.value, b.value);
    if constexpr (Call::kSegmented) return {Operator::either(b.restarts, b.value, both), a.restarts | b.restarts};
    else return {both};
  }

  static GPUSCAN_INLINE State or_identity(bool is_kept, State state) {
    const Value value = Operator::either(is_kept, state.value, Operator::identity());
    if constexpr (Call::kSegmented) return {value, is_kept ? state.restarts : 0};
    else return {value};
  }

  // What stands in front of a line, and of each of its segments.
  template <class Place> static GPUSCAN_INLINE Value initial(Place&& place) {
    if constexpr (Call::Initial::kSize > 0) return Operator::start(place);
    else return Operator::identity();
  }

  template <class Place> static GPUSCAN_INLINE Value masked(Place&& place, Position at) {
    const Value value = Operator::lift(place, at);
    return Operator::either(Call::Mask::kSize == 0 || any_set(place, typename Call::Mask{}), value, Operator::identity());
  }

  template <class Place>
  static GPUSCAN_INLINE State load(Place&& place, Position at, bool is_first, bool at_offset,
                                   Value initial) {
    Value value = masked(place, at);
    if constexpr (Call::kSegmented) {
      const bool starts_segment = any_set(place, typename Call::Resets{}) | at_offset | (Call::kOffsets & is_first);
      // Restarting at a line's first element would change the bracketing and nothing else,
      // unless the identity in front of it would spoil it.
      const bool is_needless = is_first & (Call::Initial::kSize > 0 || !Operator::defeats_identity(value));
      const bool restarts = starts_segment & !is_needless;
      if constexpr (Call::Initial::kSize > 0)
        value = Operator::either(restarts, Operator::combine(initial, value), value);
      return {value, restarts};
    } else {
      return {value};
    }
  }

  // The exclusive result at an element.
  static GPUSCAN_INLINE Value before(State prefix, State element, Value initial) {
    if constexpr (Call::kSegmented) return Operator::either(element.restarts, initial, prefix.value);
    else return prefix.value;
  }

  template <class Place> static GPUSCAN_INLINE void store(Place&& place, Value value, Position at = {}) {
    Operator::finish(place, at, value, if_empty(place, typename Call::IfEmpty{}));
  }

  // From the order of the scan to that of memory.
  static GPUSCAN_INLINE Position position(Index index, bool opens, bool closes) {
    return {index, Call::kReverse ? closes : opens, Call::kReverse ? opens : closes};
  }

 private:
  template <class Place, class... Os> static GPUSCAN_INLINE double if_empty(Place& place, List<Os...>) {
    if constexpr (sizeof...(Os) == 0) return not_a_number();
    else return cast<double>(place.template read<Os>()...);
  }

  template <class Place, class... Os> static GPUSCAN_INLINE bool any_set(Place& place, List<Os...>) {
    return (false | ... | cast<bool>(place.template read<Os>()));
  }
};

template <class Call> using StateOf = typename Elements<Call>::State;

}  // namespace gpuscan
