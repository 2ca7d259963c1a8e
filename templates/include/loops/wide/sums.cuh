// The streams that add up: over the block's lines, and over a line's lanes after the steps.
#pragma once
#include "streams.cuh"

namespace gpuscan::wide {

// An output of partial sums. Shuffles add up each warp's lines, and shared memory the warps.
template <class Spec, class O> struct PartialSums : Idle<Spec, O> {
  using T = Widened<O>;
  using Own = Thread<Spec>;
  using Idle<Spec, O>::thread;
  static constexpr int kCount = kComponents<typename O::Type>, kEntries = Own::kEntries;
  static constexpr int kRows = kIsWide<Spec, O> ? kCount / Spec::kWidth : 0, kKept = max(kEntries / Own::kWarpLines, 1);
  // Once a thread is down to one sum a step, so many threads still share that sum.
  static constexpr int kSharers = max(Own::kWarpLines / kEntries, 1), kBatch = Spec::kBatch;
  static constexpr bool kWaits = kRows > 0 && kRows * kKept <= 2 && kSharers <= kBatch;

  struct Shared {
    alignas(16) T sums[Own::kWarps][Spec::kPositions][kCount];
  };
  struct Waiting {
    Pack<T, kKept> sums[Spec::kChunk][max(kRows, 1)];
  };
  const Strided<Spec, O> line{thread, thread.template address_for_block<O>()};

  GPUSCAN_INLINE explicit PartialSums(const Own& owner) : Idle<Spec, O>{owner} {}

  GPUSCAN_INLINE void write_scalars(Shared& shared, int k, typename O::Type element, bool is_wanted) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      T sum = thread.exists ? components_of(element)[n] : 0;
      thread.template sum_over_lines<1>(&sum);
      if (is_wanted && thread.line_in_warp == 0) shared.sums[thread.warp][k][n] = sum;
    }
  }
  GPUSCAN_INLINE void write(Shared& shared, Step step, typename O::Type element) const {
    write_scalars(shared, step.in_tile(), element, thread.lane == 0);
  }
  GPUSCAN_INLINE void write(Shared& shared, int n, typename O::Type element) const {
    write_scalars(shared, thread.first_own + n, element, thread.has_own_positions());
  }

  // If not, it has the same sums as another thread.
  GPUSCAN_INLINE bool stores() const { return kEntries >= Own::kWarpLines || thread.line_in_warp < kEntries; }

  GPUSCAN_INLINE void store(Shared& shared, int k, int component, const Pack<T, kKept>& sums) const {
    const int first = thread.first_entry + thread.template first_summed<kEntries>();
    T* const element = shared.sums[thread.warp][k];
    if constexpr (kRealsInAnEntry<Spec, O> == 1 && Spec::kWidth == Own::kPaddedWidth) {
      store_element(element + place_of<Spec, O>(component, first), sums);
    } else {
#pragma unroll
      for (int n = 0; n < kKept; ++n)
        if (first + n < Spec::kWidth) element[place_of<Spec, O>(component, first + n)] = sums.at[n];
    }
  }

  template <int kLines = Own::kWarpLines, class Value> GPUSCAN_INLINE Pack<T, kKept> summed(const Pack<Value, kEntries>& values, bool counts) const {
    Pack<T, kEntries> terms;
#pragma unroll
    for (int n = 0; n < kEntries; ++n) terms.at[n] = counts ? T(values.at[n]) : 0;
    thread.template sum_over_lines<kEntries, 1, kLines>(terms.at);
    return bit_cast<Pack<T, kKept>>(terms);
  }

  template <int kComponent, class Values> GPUSCAN_INLINE void write_wide(Shared& shared, Step step, const Values& values) const {
    const auto sums = summed(values, thread.exists);
    if (stores()) store(shared, step.in_tile(), kComponent, sums);
  }

  // In an unrolled chunk, where all the warp's lines exist.
  template <int kComponent, class Values>
  GPUSCAN_INLINE void write_later(Shared& shared, Waiting& waiting, Step step, const Values& values, NanWatch& watch) const {
    if constexpr (kWaits) {
      waiting.sums[step.k][kComponent] = summed<Own::kWarpLines / kSharers>(values, true);
    } else {
      const auto sums = summed(values, true);
      if (stores()) store(shared, step.in_tile(), kComponent, sums);
      watch.show(sums);
    }
  }

  // The sharers split neighbouring steps among them, so the last rounds halve their work too.
  GPUSCAN_INLINE void commit(Shared& shared, const Waiting& waiting, Step lowest, NanWatch& watch) const {
#pragma unroll
    for (int n = 0; n < (kWaits ? kBatch / kSharers * kRows : 0); ++n) {
      const int k = lowest.k + n / max(kRows, 1) * kSharers, component = n % max(kRows, 1);
      Pack<T, kKept> sums[kSharers];
#pragma unroll
      for (int sharer = 0; sharer < kSharers; ++sharer) sums[sharer] = waiting.sums[k + sharer][component];
      thread.template sum_over_lines<kSharers, kEntries>(sums[0].at);
      store(shared, lowest.first + k + thread.template first_summed<kSharers, kEntries>(), component, sums[0]);
      watch.show(sums[0]);
    }
  }

  GPUSCAN_INLINE void flush_block(const Shared& shared, Window window) const {
    constexpr int kTogether = min(kCount & -kCount, 16 / int(sizeof(T))), kPieces = kCount / kTogether;
#pragma unroll 1
    for (unsigned place = window.begin * kPieces + threadIdx.x; place < window.end * kPieces; place += Own::kThreads) {
      const int k = place / kPieces, first = place % kPieces * kTogether;
      Pack<T, kTogether> of_warps[Own::kWarps] = {};
#pragma unroll
      for (int warp = 0; warp < Own::kWarps; ++warp)
        if (warp * Own::kWarpLines < thread.lines_in_block) of_warps[warp] = load_element<Pack<T, kTogether>>(shared.sums[warp][k] + first);
      Vector<Component<O>, kTogether> sums;
#pragma unroll
      for (int n = 0; n < kTogether; ++n)
        sums.at[n] = cast<Component<O>>(tree_total<Sum, 0, Own::kWarps, Own::kWarps>([&](int warp) { return of_warps[warp].at[n]; }));
      store_if(true, reinterpret_cast<decltype(sums)*>(line.at(window.offset + k)) + place % kPieces, sums);
    }
  }
};

// A value that the steps hand to the last phase. With a Reducer it is wide: each thread hands over
// the total of its own entries, and the last phase joins those of the lanes.
template <int kIndex_, class T, class Reducer_> struct Deferred {
  static constexpr int kIndex = kIndex_;
  using Type = T;
  using Reducer = Reducer_;
};

template <class Spec, class D> struct Handover : Idle<Spec, D> {
  using T = typename D::Type;
  using Own = Thread<Spec>;
  using Idle<Spec, D>::thread;
  static constexpr bool kReduces = !kSame<typename D::Reducer, void>;

  struct Shared {
    PaddedRow<T, Spec::kPositions> rows[Own::kThreads];
  };
  struct Waiting {
    Pack<T, Spec::kChunk> values;
  };
  Pack<T, Own::kOwn> totals;

  GPUSCAN_INLINE explicit Handover(const Own& owner) : Idle<Spec, D>{owner} {}

  template <class Value> GPUSCAN_INLINE T own_total(const Value& value) const {
    if constexpr (kReduces) return thread.template own_total<typename D::Reducer>(value);
    else return value;
  }

  GPUSCAN_INLINE void commit(Shared& shared, const Waiting& waiting, Step lowest, NanWatch& watch) const {
    Pack<T, Spec::kBatch> values;
#pragma unroll
    for (int n = 0; n < Spec::kBatch; ++n) values.at[n] = waiting.values.at[lowest.k + n];
    store_element(shared.rows[threadIdx.x].at + lowest.in_tile(), values);
    watch.show(values);
  }

  // For the lane's own positions.
  GPUSCAN_INLINE void gather(const Shared& shared) {
    const int first = thread.has_own_positions() ? thread.first_own : 0;
    auto of_lane = [&](int lane) { return load_element<Pack<T, Own::kOwn>>(shared.rows[thread.thread_of(lane)].at + first); };
    if constexpr (kReduces) {
      constexpr int kLanesWithEntries = (Spec::kWidth + Own::kEntries - 1) / Own::kEntries;
      totals = tree_total<Each, 0, Spec::kLanes, kLanesWithEntries>(of_lane);
    } else {
      totals = of_lane(thread.lane);
    }
  }

  struct Each {
    static GPUSCAN_INLINE Pack<T, Own::kOwn> of(Pack<T, Own::kOwn> a, Pack<T, Own::kOwn> b) {
#pragma unroll
      for (int n = 0; n < Own::kOwn; ++n) a.at[n] = D::Reducer::of(a.at[n], b.at[n]);
      return a;
    }
  };
};

}  // namespace gpuscan::wide
