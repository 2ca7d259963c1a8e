// Load, combine and store for one call: masks, segments and initial values wrapped round the
// operator. An Accessor is anything with read<Operand>(), look_up<Operand>(entry) and write<Operand>(value).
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

// Whether an element is the first, and the last, in the direction of the scan.
struct Ends {
  bool opens, closes;
};

template <class Spec> struct Elements {
  using Operator = typename Spec::Operator;
  using Value = typename Operator::Value;
  using State = Running<Value, Spec::kSegmented>;

  static GPUSCAN_INLINE State identity() { return {Operator::identity()}; }

  static GPUSCAN_INLINE State combine(State a, State b) {
    const Value both = Operator::combine(a.value, b.value);
    if constexpr (Spec::kSegmented) return {Operator::either(b.restarts, b.value, both), a.restarts | b.restarts};
    else return {both};
  }

  static GPUSCAN_INLINE State either(bool is_first, State first, State second) {
    const Value value = Operator::either(is_first, first.value, second.value);
    if constexpr (Spec::kSegmented) return {value, is_first ? first.restarts : second.restarts};
    else return {value};
  }

  static GPUSCAN_INLINE State or_identity(bool is_kept, State state) { return either(is_kept, state, identity()); }

  // What stands in front of a line, and of each of its segments.
  template <class Accessor> static GPUSCAN_INLINE Value initial(Accessor&& accessor) {
    if constexpr (Spec::Initial::kSize > 0) return Operator::start(accessor);
    else return Operator::identity();
  }

  template <class Accessor> static GPUSCAN_INLINE Value masked(Accessor&& accessor, Position at) {
    at.is_kept = true;  // or else the value is dropped
    const Value value = Operator::lift(accessor, at);
    return Operator::either(Spec::Mask::kSize == 0 || any_set(accessor, typename Spec::Mask{}), value,
                            Operator::identity());
  }

  template <class Accessor>
  static GPUSCAN_INLINE State load(Accessor&& accessor, Position at, bool is_first, bool at_offset,
                                   Value initial) {
    Value value = masked(accessor, at);
    if constexpr (Spec::kSegmented) {
      const bool starts_segment = any_set(accessor, typename Spec::Resets{}) | (Spec::kRestartsAtOffsets & (at_offset | is_first));
      // Restarting at a line's first element would change the bracketing and nothing else,
      // unless the identity in front of it would spoil it.
      const bool is_needless = is_first & (Spec::Initial::kSize > 0 || !Operator::defeats_identity(value));
      const bool restarts = starts_segment & !is_needless;
      if constexpr (Spec::Initial::kSize > 0)
        value = Operator::either(restarts, Operator::combine(initial, value), value);
      return {value, restarts};
    } else {
      return {value};
    }
  }

  // The exclusive result at an element.
  static GPUSCAN_INLINE Value before(State prefix, State element, Value initial) {
    if constexpr (Spec::kSegmented) return Operator::either(element.restarts, initial, prefix.value);
    else return prefix.value;
  }

  // From a state, or in a transform from its summary. The tail's states are never used: each of its
  // elements is as if masked, and alone in its segment.
  template <class Accessor, class Known>
  static GPUSCAN_INLINE void store(Accessor&& accessor, Known known, Position at = {}) {
    if constexpr (Spec::kScan && Spec::kRestartsAtOffsets) known = Operator::either(at.is_in_tail, initial(accessor), known);
    if constexpr (Spec::kTransform) at.is_kept = !at.is_in_tail && (Spec::Mask::kSize == 0 || any_set(accessor, typename Spec::Mask{}));
    Operator::finish(accessor, at, known);
  }

  // From the order of the scan to that of memory.
  static GPUSCAN_INLINE Position position(Index index, Ends of_line, Ends of_segment, int segment, bool is_in_tail) {
    if (Spec::kRestartsAtOffsets) of_line = of_segment;
    if (Spec::kReverse) return {index, of_line.closes, of_line.opens, of_segment.closes, of_segment.opens, segment, is_in_tail};
    return {index, of_line.opens, of_line.closes, of_segment.opens, of_segment.closes, segment, is_in_tail};
  }

 private:
  template <class Accessor, class... Os> static GPUSCAN_INLINE bool any_set(Accessor& accessor, List<Os...>) {
    return (false | ... | cast<bool>(accessor.template read<Os>()));
  }
};

template <class Spec> using StateOf = typename Elements<Spec>::State;

}  // namespace gpuscan
