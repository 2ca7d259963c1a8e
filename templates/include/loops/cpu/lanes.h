// How the CPU holds a loop's values: side by side for kLanes lines, which the compiler vectorises across.
#pragma once
#include "../../cpu/loops.h"  // first, for its pragmas

#include "../place.h"

namespace gpuscan::cpu {

template <class T, int kWidth, int kLanes> struct Entries {
  T at[max(kWidth, 1)][kLanes];
};

template <class Spec, int kLanes> struct Lanes {
  template <class T> using InLane = Either<kSame<T, bool>, int, T>;  // GCC cannot vectorise a select by a stored bool
  template <class T> using Scalar = Pack<InLane<T>, kLanes>;
  template <class T> using Wide = Entries<InLane<T>, Spec::kWidth, kLanes>;

  template <class Visit> static GPUSCAN_INLINE void for_lanes(Visit visit) {
    if constexpr (kLanes == 1) visit(0);
    else in_lanes<kLanes>(0, visit);
  }

  // With one line, the vectors lie along its entries.
  template <class Visit> static GPUSCAN_INLINE void for_entries(Visit visit) {
    if constexpr (kLanes == 1) {
      in_lanes<Spec::kWidth>(0, [&](Index entry) GPUSCAN_INLINE_LAMBDA { visit(entry, 0); });
    } else {
#pragma GCC unroll 1
      for (Index entry = 0; entry < Spec::kWidth; ++entry)
        for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { visit(entry, lane); });
    }
  }

  // It overwrites the terms.
  template <class Reducer, class T> static GPUSCAN_INLINE void reduce(Pack<T, kLanes>& total, Entries<T, Spec::kWidth, kLanes>& terms) {
#pragma GCC unroll 8
    for (int apart = 1; apart < Spec::kWidth; apart *= 2) {
      for (int n = 0; n + apart < Spec::kWidth; n += 2 * apart)
        for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { terms.at[n][lane] = Reducer::of(terms.at[n][lane], terms.at[n + apart][lane]); });
    }
    for_lanes([&](Index lane) GPUSCAN_INLINE_LAMBDA { total.at[lane] = terms.at[0][lane]; });
  }
};

}  // namespace gpuscan::cpu
