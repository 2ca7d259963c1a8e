// Several levels of a line's tree at once, in AVX2's registers.
//
// Each level deinterleaves the even and odd nodes. Keeping them in order takes a shuffle across a
// vector's 128-bit halves, which is slow in AVX2. So a square, which is n vectors of n lanes, goes through
// log2(n) levels with its nodes permuted. Only the top level exchanges halves, and that puts the n
// totals back in order.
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

 private:
  // kSide states, with a vector for each field.
  struct StateVector {
    Vector fields[S::kFields];
  };

  template <class Visit> static GPUSCAN_INLINE void for_fields(Visit visit) {
#pragma GCC unroll 4
    for (int field = 0; field < S::kFields; ++field) visit(field);
  }

  template <int kCount> static GPUSCAN_INLINE StateVector load(const StateArrays<Spec, kCount>& states, Index first) {
    StateVector vector;
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA {
      memcpy(&vector.fields[field], reinterpret_cast<const char*>(&states) + (field * kCount + first) * kFieldBytes, sizeof(Vector));
    });
    return vector;
  }

  template <int kCount> static GPUSCAN_INLINE void store(StateArrays<Spec, kCount>& states, Index first, const StateVector& vector) {
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA {
      memcpy(reinterpret_cast<char*>(&states) + (field * kCount + first) * kFieldBytes, &vector.fields[field], sizeof(Vector));
    });
  }

  // The operator takes only scalars. Once GCC has vectorised this loop, it drops the arrays.
  static GPUSCAN_INLINE StateVector combine(const StateVector& left, const StateVector& right) {
    StateArrays<Spec, kSide> a, b, both;
    store(a, 0, left), store(b, 0, right);
    in_lanes<kSide>(0, [&](Index n) GPUSCAN_INLINE_LAMBDA { both.set(n, Elements<Spec>::combine(a.get(n), b.get(n))); });
    return load(both, 0);
  }

  template <Shuffle kKind> static GPUSCAN_INLINE void shuffle_fields(StateVector& a, StateVector& b) {
    for_fields([&](int field) GPUSCAN_INLINE_LAMBDA { shuffle<kKind>(a.fields[field], b.fields[field]); });
  }

  // A scan keeps each level's left nodes between those of its two halves: kVectors - 1 vectors in all.
  template <int kVectors, class Nodes>
  static GPUSCAN_INLINE StateVector up_sweep(S& states, const Nodes& nodes, Index from, Index left_totals) {
    if constexpr (kVectors == 1) {
      return load(nodes, from);
    } else {
      constexpr int kHalf = kVectors / 2 * kSide;
      StateVector left = up_sweep<kVectors / 2>(states, nodes, from, left_totals);
      StateVector right = up_sweep<kVectors / 2>(states, nodes, from + kHalf, left_totals + kHalf);
      shuffle_fields<kVectors == kSide ? Shuffle::exchange_halves : Shuffle::unzip>(left, right);
      if constexpr (kScans<Spec>) store(states, left_totals + kHalf - kSide, left);
      return combine(left, right);
    }
  }

  struct PrefixVectors {
    StateVector exclusive, inclusive;
  };

  // The prefix at a node's middle is its left child's inclusive prefix, and its right child's exclusive one.
  template <int kVectors, class Keep>
  static GPUSCAN_INLINE void down_sweep(const S& states, PrefixVectors parents, Index left_totals, Index to, Keep keep) {
    if constexpr (kVectors == 1) {
      keep(to, parents);
    } else {
      constexpr int kHalf = kVectors / 2 * kSide;
      constexpr Shuffle kShuffle = kVectors == kSide ? Shuffle::exchange_halves : Shuffle::zip;
      const StateVector middle = combine(parents.exclusive, load(states, left_totals + kHalf - kSide));
      PrefixVectors first{parents.exclusive, middle}, second{middle, parents.inclusive};
      shuffle_fields<kShuffle>(first.exclusive, second.exclusive);
      shuffle_fields<kShuffle>(first.inclusive, second.inclusive);
      down_sweep<kVectors / 2>(states, first, left_totals, to, keep);
      down_sweep<kVectors / 2>(states, second, left_totals + kHalf, to + kHalf, keep);
    }
  }

 public:
  // How many left nodes a scan stores for `count` totals. Squares are stored whole.
  static GPUSCAN_INLINE int left_nodes_for(unsigned count) { return (count + kSide - 1) / kSide * kSide * (kSide - 1); }

  // Writes one square's kSide totals to `states`, each of kSide consecutive `nodes`.
  template <class Nodes> static GPUSCAN_INLINE void up_one(S& states, const Nodes& nodes, Index from, Index left_totals, Index to) {
    store(states, to, up_sweep<kSide>(states, nodes, from, left_totals));
  }

  // From the prefixes of those totals, writes both kinds of prefix of their nodes. They go to local arrays,
  // so the compiler drops the work for a kind that is never read.
  template <class Nodes>
  static GPUSCAN_INLINE void down_one(const S& states, Prefixes from, Index left_totals, Nodes& exclusive, Nodes& inclusive, Index to) {
    const PrefixVectors totals{load(states, from.exclusive), load(states, from.inclusive)};
    down_sweep<kSide>(states, totals, left_totals, to, [&](Index first, const PrefixVectors& found) GPUSCAN_INLINE_LAMBDA {
      store(exclusive, first, found.exclusive), store(inclusive, first, found.inclusive);
    });
  }

  // The same for enough squares to have `count` totals, with exclusive prefixes.
  static GPUSCAN_INLINE void up(Frame& frame, int count, Index from, Index left_totals, Index to) {
    S& states = S::of(frame);
    Loops<Spec>(frame).template in_blocks<kSide * kSide>(count * kSide, [&](Index square) GPUSCAN_INLINE_LAMBDA {
      const Index n = square * kSide;
      up_one(states, states, from + n * kSide, left_totals + n * (kSide - 1), to + n);
    });
  }

  static GPUSCAN_INLINE void down(Frame& frame, int count, Index from, Index left_totals, Index to) {
    S& states = S::of(frame);
    Loops<Spec>(frame).template in_blocks<kSide * kSide>(count * kSide, [&](Index square) GPUSCAN_INLINE_LAMBDA {
      const Index n = square * kSide;
      auto keep = [&](Index first, const PrefixVectors& found) GPUSCAN_INLINE_LAMBDA { store(states, first, found.exclusive); };
      down_sweep<kSide>(states, {load(states, from + n)}, left_totals + n * (kSide - 1), to + n * kSide, keep);
    });
  }
};

}  // namespace gpuscan::cpu
