// Several levels of a line's tree at once, in AVX2's registers.
//
// A level parts the even nodes from the odd ones. To keep them in order AVX2 must move lanes between
// the halves of a vector, which is slow. So a square, which is n vectors of n lanes, climbs log2(n)
// levels with its nodes out of order. Only the top level exchanges halves, and that leaves the n
// totals in order again.
#pragma once
#include "shuffles.h"
#include "states.h"

namespace gpuscan::cpu {

template <class Spec> class Square {
  using S = States<Spec>;
  static constexpr int kFieldBytes = Spec::kFieldSizes[0];
  using Vector = Either<kFieldBytes == 8, Doubles, Floats>;

 public:
  static constexpr int kSide = sizeof(Vector) / kFieldBytes;
  // All fields must be shuffled alike, and fit in the registers.
  static constexpr bool kIsUsed = [] {
    bool is_used = Spec::kVectorBytes == sizeof(Vector) && Spec::kHasSimpleCombine && S::kLanes == 16 && S::kFields <= 3;
    for (int n = 0; n < S::kFields; ++n) is_used &= Spec::kFieldSizes[n] == sizeof(Vector{}[0]);
#ifdef __clang__
    is_used = false;  // its code for squares is slower than its code for levels
#endif
    return is_used;
  }();

 private:
  // kSide states.
  struct Row {
    Vector fields[S::kFields];
  };

  template <class Visit> static GPUSCAN_INLINE void for_fields(Visit visit) {
#pragma GCC unroll 4
    for (int field = 0; field < S::kFields; ++field) visit(field);
  }

  template <int kCount> static GPUSCAN_INLINE Row load(const StateArrays<Spec, kCount>& states, Index first) {
    Row row;
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA {
      memcpy(&row.fields[field], reinterpret_cast<const char*>(&states) + (field * kCount + first) * kFieldBytes, sizeof(Vector));
    });
    return row;
  }

  template <int kCount> static GPUSCAN_INLINE void store(StateArrays<Spec, kCount>& states, Index first, const Row& row) {
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA {
      memcpy(reinterpret_cast<char*>(&states) + (field * kCount + first) * kFieldBytes, &row.fields[field], sizeof(Vector));
    });
  }

  // The operator takes only scalars. Once GCC has vectorised this loop, it drops the arrays.
  static GPUSCAN_INLINE Row combine(const Row& left, const Row& right) {
    StateArrays<Spec, kSide> a, b, both;
    store(a, 0, left), store(b, 0, right);
    in_lanes<kSide>(0, [&](Index n) GPUSCAN_INLINE_LAMBDA { both.set(n, Elements<Spec>::combine(a.get(n), b.get(n))); });
    return load(both, 0);
  }

  template <Shuffle kKind> static GPUSCAN_INLINE void shuffle_rows(Row& a, Row& b) {
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA { shuffle<kKind>(a.fields[field], b.fields[field]); });
  }

  // A scan keeps each level's left nodes between those of its two halves: kRows - 1 rows in all.
  template <int kRows> static GPUSCAN_INLINE Row total(S& states, Index from, Index left_totals) {
    if constexpr (kRows == 1) {
      return load(states, from);
    } else {
      constexpr int kHalf = kRows / 2 * kSide;
      Row left = total<kRows / 2>(states, from, left_totals);
      Row right = total<kRows / 2>(states, from + kHalf, left_totals + kHalf);
      shuffle_rows<kRows == kSide ? Shuffle::exchange_halves : Shuffle::unzip>(left, right);
      if constexpr (kScans<Spec>) store(states, left_totals + kHalf - kSide, left);
      return combine(left, right);
    }
  }

  template <int kRows> static GPUSCAN_INLINE void hand_down(S& states, Row prefixes, Index left_totals, Index to) {
    if constexpr (kRows == 1) {
      store(states, to, prefixes);
    } else {
      constexpr int kHalf = kRows / 2 * kSide;
      Row later = combine(prefixes, load(states, left_totals + kHalf - kSide));
      shuffle_rows<kRows == kSide ? Shuffle::exchange_halves : Shuffle::zip>(prefixes, later);
      hand_down<kRows / 2>(states, prefixes, left_totals, to);
      hand_down<kRows / 2>(states, later, left_totals + kHalf, to + kHalf);
    }
  }

 public:
  // How many left nodes are kept below so many totals.
  static GPUSCAN_INLINE int kept_below(unsigned totals) { return (totals + kSide - 1) / kSide * kSide * (kSide - 1); }

  // Gives so many totals, each of kSide nodes.
  static GPUSCAN_INLINE void up(Frame& frame, int totals, Index from, Index left_totals, Index to) {
    S& states = S::of(frame);
    Loops<Spec>(frame).template in_blocks<kSide * kSide>(totals * kSide, [&](Index square) GPUSCAN_INLINE_LAMBDA {
      const Index n = square * kSide;
      store(states, to + n, total<kSide>(states, from + n * kSide, left_totals + n * (kSide - 1)));
    });
  }

  // From the prefixes in front of those totals to the prefixes in front of their nodes.
  static GPUSCAN_INLINE void down(Frame& frame, int totals, Index from, Index left_totals, Index to) {
    S& states = S::of(frame);
    Loops<Spec>(frame).template in_blocks<kSide * kSide>(totals * kSide, [&](Index square) GPUSCAN_INLINE_LAMBDA {
      const Index n = square * kSide;
      hand_down<kSide>(states, load(states, from + n), left_totals + n * (kSide - 1), to + n * kSide);
    });
  }
};

}  // namespace gpuscan::cpu
