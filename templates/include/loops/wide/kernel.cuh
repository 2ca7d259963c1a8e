// A loop with a wide dim on a GPU. A block walks its lines a tile at a time, in three phases:
//
//   prepare    the scalars that need no state; each lane of a line takes some of the positions
//   step       the positions in order; each lane takes some of the entries
//   conclude   the scalars that feed no state, by positions again
//
// Shared memory hands values from one phase to the next, while the next tile is loaded into registers.
//
// In a gradient, 0 times an infinity or a NaN must be 0. Testing every product would double a step's
// cost, so a *quick* pass multiplies plainly. Only if that gives a NaN is it taken again with tests.
#pragma once
#include "sums.cuh"

namespace gpuscan::wide {

template <class Spec, class O>
using StreamFor = Either<O::kIndexing == Indexing::partial_sum, PartialSums<Spec, O>,
                  Either<O::kLayout == Layout::per_line && !kIsOutput<O>, Constant<Spec, O>,
                  Either<O::kLayout == Layout::broadcast, Broadcast<Spec, O>,
                  Either<O::kStaged, OwnPositions<Spec, O>, Direct<Spec, O>>>>>;

template <class Spec> struct Registers {
  template <class T> using Scalar = T;
  template <class T> using Wide = Pack<T, Thread<Spec>::kEntries>;
};

template <class Spec, class = typename Spec::Operands, class = typename Spec::Loop::DeferredValues> struct Walker;

template <class Spec, class... Os, class... Ds>
struct Walker<Spec, List<Os...>, List<Ds...>> : StreamFor<Spec, Os>..., Handover<Spec, Ds>... {
  using Loop = typename Spec::Loop;
  using Prepared = typename Loop::Prepared;
  using Terms = typename Loop::Terms;
  using State = typename Loop::template State<Registers<Spec>>;
  using Replayed = typename Loop::template Replayed<Registers<Spec>>;
  static constexpr int kPositions = Spec::kPositions, kChunk = Spec::kChunk, kBatch = Spec::kBatch;
  static constexpr int kOwn = Thread<Spec>::kOwn, kEntries = Thread<Spec>::kEntries;
  static constexpr bool kHasSums = Spec::kSummedLines > 1;
  static constexpr bool kSharesAcrossWarps = kHasSums || (... || (Os::kLayout == Layout::broadcast));

  using PreparedRow = PaddedRow<Prepared, Loop::kPrepares ? kPositions : 1>;

  // Shared memory has a PreparedRow for each line, and then each stream's part. As bases of one
  // struct, nvcc would lose track of those parts being in shared memory.
  static GPUSCAN_CONSTEXPR int shared_bytes_before(int stream) {
    const int sizes[] = {sizeof(typename StreamFor<Spec, Os>::Shared)..., sizeof(typename Handover<Spec, Ds>::Shared)...};
    int bytes = Spec::kLines * sizeof(PreparedRow);
    for (int n = 0; n < stream; ++n) bytes += (sizes[n] + 15) & -16;
    return bytes;
  }
  static constexpr int kSharedBytes = shared_bytes_before(sizeof...(Os) + sizeof...(Ds));

  const Thread<Spec>& thread;
  State state;
  Replayed restored, next_restored;  // from the checkpoints of this chunk and the next
  Terms totals{};
  const bool is_aligned = __all_sync(0xffffffffu, (... && stream<Os>().is_aligned()));

  // What a quick pass holds until it ends. As part of the Walker, its arrays would keep nvcc from
  // splitting that into registers until it was too late for other optimisations.
  struct Attempt : StreamFor<Spec, Os>::Waiting..., Handover<Spec, Ds>::Waiting... {
    NanWatch watch;
  };

  GPUSCAN_INLINE explicit Walker(const Thread<Spec>& thread) : StreamFor<Spec, Os>(thread)..., Handover<Spec, Ds>(thread)..., thread(thread) {}

  template <class O> GPUSCAN_INLINE StreamFor<Spec, O>& stream() { return *this; }
  template <class D> GPUSCAN_INLINE Handover<Spec, D>& handover() { return *this; }

  template <class Stream, int kNumber> static GPUSCAN_INLINE auto& shared_part() {
    constexpr int kAt = shared_bytes_before(kNumber);
    return *reinterpret_cast<typename Stream::Shared*>(gpuscan_shared + kAt);
  }
  template <class O> static GPUSCAN_INLINE auto& shared_of() { return shared_part<StreamFor<Spec, O>, O::kIndex>(); }
  template <class D> static GPUSCAN_INLINE auto& rows_of() { return shared_part<Handover<Spec, D>, sizeof...(Os) + D::kIndex>(); }
  GPUSCAN_INLINE Prepared* prepared_row() const { return reinterpret_cast<PreparedRow*>(gpuscan_shared)[thread.line_in_block].at; }

  // What the loop's functions see. `Where` is a Step, or the number of one of the lane's own positions.
  // It is also their Accessor, of the thread's entry `n`.
  template <class Where, bool kIsQuick = false> struct At : Registers<Spec> {
    Walker& walker;
    const Where where;
    Prepared prepared;
    Replayed replayed_next;
    Attempt* attempt;
    int n = 0;

    GPUSCAN_INLINE At(Walker& walker, Where where) : walker(walker), where(where) {}

    template <class Visit> GPUSCAN_INLINE void for_each_line(Visit visit) const { visit(*this); }
    template <class Visit> GPUSCAN_INLINE void for_each_entry(Visit visit) const {
      At accessor = *this;
#pragma unroll
      for (int entry = 0; entry < kEntries; ++entry) accessor.n = entry, visit(accessor);
    }

    template <class T> GPUSCAN_INLINE T& operator[](T& scalar) const { return scalar; }
    template <class T> GPUSCAN_INLINE T& operator[](Pack<T, kEntries>& wide) const { return wide.at[n]; }
    template <class T> GPUSCAN_INLINE T operator[](const Pack<T, kEntries>& wide) const { return wide.at[n]; }
    GPUSCAN_INLINE int entry() const { return walker.thread.entry(n); }
    GPUSCAN_INLINE Terms totals() const { return walker.totals; }

    // Wherever the plain product is not a NaN it is the result, so both passes give the same bits.
    template <class T> GPUSCAN_INLINE T mul_zero_wins(T a, T b) const {
      const T product = a * b;
      return !kIsQuick && has_nan(product) && (a == 0 || b == 0) ? T(0) : product;
    }
    template <class T> GPUSCAN_INLINE void watch(const T& value) const {
      if constexpr (kIsQuick && Spec::kSpeculates) attempt->watch.show(value);
    }

    template <class O> GPUSCAN_INLINE typename O::Type read() const { return walker.stream<O>().read(where); }
    template <class O, int kComponent> GPUSCAN_INLINE auto read_entry() const {
      return walker.stream<O>().template read_entry<kComponent>(shared_of<O>(), where, n);
    }

    template <class O> GPUSCAN_INLINE void write(typename O::Type element) const {
      walker.stream<O>().write(shared_of<O>(), where, element);
    }
    template <class O, int kComponent, class T> GPUSCAN_INLINE void write_wide(const Pack<T, kEntries>& values) const {
      auto& stream = walker.stream<O>();
      if constexpr (O::kIndexing != Indexing::partial_sum) stream.template write_wide<kComponent>(where, values), watch(values);
      else if constexpr (kIsQuick) stream.template write_later<kComponent>(shared_of<O>(), *attempt, where, values, attempt->watch);
      else stream.template write_wide<kComponent>(shared_of<O>(), where, values);
    }

    template <class Reducer, class T> GPUSCAN_INLINE void reduce(T& total, const Pack<T, kEntries>& terms) const {
      total = walker.thread.template total<Reducer>(terms);
    }
    template <class D, class Value> GPUSCAN_INLINE void defer(const Value& value) const {
      const auto total = walker.handover<D>().own_total(value);
      if constexpr (kIsQuick) static_cast<typename Handover<Spec, D>::Waiting&>(*attempt).values.at[where.k] = total;
      else rows_of<D>().rows[threadIdx.x].at[where.in_tile()] = total;
    }
    template <class D> GPUSCAN_INLINE typename D::Type deferred() const { return walker.handover<D>().totals.at[where]; }
  };

  template <bool kIsQuick> GPUSCAN_INLINE At<Step, kIsQuick> at_step(Step step) {
    At<Step, kIsQuick> lines(*this, step);
    if constexpr (Loop::kPrepares) lines.prepared = prepared_row()[step.in_tile()];
    return lines;
  }

  GPUSCAN_INLINE Place place_of(Step step) const { return thread.segment.at(step.offset + step.in_tile()); }

  template <class Visit> GPUSCAN_INLINE void as_whole_if_it_is(Window window, Visit visit) const {
    if (is_aligned && window.end - window.begin == kPositions) visit(WholeWindow<Spec>{window.offset});
    else visit(window);
  }

  GPUSCAN_INLINE void fetch(Window window) {
    as_whole_if_it_is(window, [&](auto window) GPUSCAN_INLINE_LAMBDA { (stream<Os>().fetch(window), ...); });
  }

  GPUSCAN_INLINE void prepare(Window window) {
    Pack<Prepared, kOwn> own;
    unrolled<kOwn>([&](int n) GPUSCAN_INLINE_LAMBDA { Loop::prepare(At<int>(*this, n), place_of({window.offset, thread.first_own, n}), own.at[n]); });
    if (thread.has_own_positions()) store_element(prepared_row() + thread.first_own, own);
  }

  // Position k of the chunk, where the forward loop went from `before` to `after`.
  template <bool kIsQuick> GPUSCAN_INLINE void take_step(Step step, const Replayed& before, const Replayed& after, Attempt* attempt = nullptr) {
    auto lines = at_step<kIsQuick>(step);
    lines.replayed_next = after, lines.attempt = attempt;
    Loop::step(lines, place_of(step), state, before);
  }

  GPUSCAN_INLINE void replay(Step step, const Replayed& before, Replayed& after) { Loop::replay(at_step<false>(step), place_of(step), before, after); }

  // The whole chunk that starts at `first` in the tile. Returns false if it must be taken again.
  GPUSCAN_INLINE bool take_unrolled_steps(int offset, int first) {
    auto step = [=](int n) { return Step{offset, first, Spec::kReverse ? kChunk - 1 - n : n}; };
    Replayed replayed[kChunk + 1];  // the forward loop ran the other way, so it left step n with replayed[n]
    replayed[kChunk] = restored;
#pragma unroll
    for (int n = kChunk - 1; n >= 0; --n) replay(step(n), replayed[n + 1], replayed[n]);
    if constexpr (Spec::kReplays) __syncwarp();  // or the compiler would keep all that the replay read, and run out of registers
    Attempt attempt;
    auto commit = [&](int batch) GPUSCAN_INLINE_LAMBDA {
      const Step lowest = step(batch * kBatch + Spec::kReverse * (kBatch - 1));
      (stream<Os>().commit(shared_of<Os>(), attempt, lowest, attempt.watch), ...);
      (handover<Ds>().commit(rows_of<Ds>(), attempt, lowest, attempt.watch), ...);
    };
#pragma unroll
    for (int n = 0; n < kChunk; ++n) {
      take_step<true>(step(n), replayed[n + 1], replayed[n], &attempt);
      if (n % kBatch == kBatch - 1 && n >= kBatch) commit(n / kBatch - 1);
    }
    commit(kChunk / kBatch - 1);
    Loop::show(attempt.watch, state);
    return !Spec::kSpeculates || !attempt.watch.has_seen_nan_in_warp();
  }

  // Its positions `begin` to `end`. Each replays from the checkpoint, which spares an array in local memory.
  GPUSCAN_INLINE void take_steps(int offset, int first, int begin, int end) {
    auto step = [=](int n) { return Step{offset, first, Spec::kReverse ? begin + end - 1 - n : n}; };
#pragma unroll 1
    for (int n = begin; n < end; ++n) {
      Replayed before, after = restored;
#pragma unroll 1
      for (int earlier = end - 1; Spec::kReplays && earlier >= n; --earlier) before = after, replay(step(earlier), before, after);
      take_step<false>(step(n), before, after);
    }
  }

  // For the chunk that holds this position, if the segment has that.
  GPUSCAN_INLINE void fetch_checkpoint(int position) {
    if (Spec::kReplays && position >= thread.segment.begin && position < thread.segment.end)
      Loop::restore(At<Step>(*this, {position, 0, 0}), next_restored);
  }

  GPUSCAN_INLINE void fetch_next_checkpoint(int chunk_start) { fetch_checkpoint(chunk_start + (Spec::kReverse ? -1 : kChunk)); }

  GPUSCAN_INLINE void walk_chunk(Window window, int first, bool may_unroll) {
    const int begin = max(window.begin - first, 0), end = min(window.end - first, kChunk);
    if (begin >= end) return;
    Loop::save(At<Step>(*this, {window.offset, first, 0}), state);
    if constexpr (Spec::kFetchesLate) restored = next_restored;
    else fetch_next_checkpoint(window.offset + first);
    bool is_done = false;
    if constexpr (Spec::kUnrolls) {
      if (may_unroll && end - begin == kChunk) {
        const State entered = state;
        is_done = take_unrolled_steps(window.offset, first);
        if (!is_done) state = entered, __syncwarp();  // other lanes will now store where this one did
      }
    }
    if (!is_done) take_steps(window.offset, first, begin, end);
    // Any later, and waiting for this load would also wait for the loads of another tile.
    if constexpr (!Spec::kFetchesLate) restored = next_restored;
  }

  // Returns false if it must be done again.
  template <bool kIsQuick> GPUSCAN_INLINE bool conclude_own(Window window, Terms (&terms)[kOwn]) {
    Attempt attempt;
    unrolled<kOwn>([&](int n) GPUSCAN_INLINE_LAMBDA {
      At<int, kIsQuick> lines(*this, n);
      lines.attempt = &attempt;
      Loop::conclude(lines, place_of({window.offset, thread.first_own, n}), terms[n]);
      if (thread.first_own + n < window.begin || thread.first_own + n >= window.end) terms[n] = {};
    });
    return !kIsQuick || !attempt.watch.has_seen_nan_in_warp();
  }

  GPUSCAN_INLINE void conclude(Window window) {
    (handover<Ds>().gather(rows_of<Ds>()), ...);
    Terms terms[kOwn];
    if (!conclude_own<Spec::kSpeculates>(window, terms)) conclude_own<false>(window, terms);
    as_whole_if_it_is(window, [&](auto window) GPUSCAN_INLINE_LAMBDA { (stream<Os>().flush(window), ...); });
    // The totals go from lane to lane, so that they add the terms in the order of the steps.
    constexpr int kLanesWithTerms = Loop::kHasTerms ? kPositions / kOwn : 0;
#pragma unroll
    for (int turn = 0; turn < kLanesWithTerms; ++turn) {
#pragma unroll
      for (int n = 0; n < kOwn; ++n) Loop::add(totals, terms[Spec::kReverse ? kOwn - 1 - n : n]);
      totals = from_lane(totals, thread.thread_of(Spec::kReverse ? kLanesWithTerms - 1 - turn : turn));
    }
  }

  GPUSCAN_INLINE Window window_at(int offset) const {
    return {offset, max(thread.segment.begin - offset, 0), min(thread.segment.end - offset, kPositions)};
  }

  static GPUSCAN_INLINE void meet() { kSharesAcrossWarps ? __syncthreads() : __syncwarp(); }

  GPUSCAN_INLINE void walk() {
    const Segment& segment = thread.segment;
    const At<Step> at_no_step(*this, {});
    Loop::start(at_no_step, segment.at(0), state);
    const int first_position = Spec::kReverse ? segment.end - 1 : segment.begin;
    const int tiles = segment.begin < segment.end ? (segment.end - 1) / kPositions - segment.begin / kPositions + 1 : 0;
    // From votes, so that the compiler knows that a warp does not diverge on them.
    const bool has_lines = __any_sync(0xffffffffu, thread.exists), may_unroll = !kHasSums || __all_sync(0xffffffffu, thread.exists);
    Window next = window_at(first_position & -kPositions);
    fetch_checkpoint(first_position);
    if (tiles > 0) fetch(next);
    restored = next_restored;

    for (int left = tiles; left > 0; --left) {
      const Window window = next;
      next = window_at(window.offset + (Spec::kReverse ? -kPositions : kPositions));
      (stream<Os>().receive(shared_of<Os>()), ...);
      if (!Spec::kFetchesLate && left > 1) fetch(next);
      if constexpr (Loop::kPrepares) prepare(window);
      meet();
      if (has_lines) {
#pragma unroll 1
        for (int done = 0; done < kPositions; done += kChunk)
          walk_chunk(window, Spec::kReverse ? kPositions - kChunk - done : done, may_unroll);
        __syncwarp();
      }
      if (Spec::kFetchesLate && left > 1) fetch(next), fetch_next_checkpoint(window.offset);
      if (has_lines) conclude(window);
      meet();
      (stream<Os>().flush_block(shared_of<Os>(), window), ...);
    }
    Loop::finish(at_no_step, segment.at(0), state);
  }
};

template <class Spec>
__global__ __launch_bounds__(Thread<Spec>::kThreads, Spec::kBlocks) void walk_lines(const __grid_constant__ WideArguments<Spec> args, int) {
  if constexpr (Spec::kOffsets) await_previous_kernel();
  const Thread<Spec> thread(args);
  if constexpr (Spec::kOffsets)
    if (args.bad_offsets().is_raised()) return poison(thread, typename Spec::Outputs{});
  Walker<Spec>(thread).walk();
}

template <class Spec> Index blocks_for(const View<Spec>& view) {
  return covering(view.rows.value, Spec::kLines) * view.segments * view.columns.value * view.batches;
}

}  // namespace gpuscan::wide

namespace gpuscan {

using wide::Deferred;

template <class Spec> Index scratch_bytes(const void* packed_geometry) {
  const auto view = view_of<Spec>(unpacked<typename Spec::Geometry>(packed_geometry), typename Spec::Operands{});
  return wide::blocks_for(view) > INT32_MAX ? -1 : kScratchBytes<Spec>;
}

template <class Spec> const char* run(const void* packed_geometry, const void* packed_buffers) {
  const auto geometry = unpacked<typename Spec::Geometry>(packed_geometry);
  const auto buffers = unpacked<typename Spec::Buffers>(packed_buffers);
  const auto tensors = tensors_of<Spec>(geometry, buffers);
  const WideArguments<Spec> args{{tensors}, Divisor::of(covering(tensors.view.rows.value, Spec::kLines)), Divisor::of(tensors.view.segments)};
  auto launcher = launcher_for<Spec>(args, geometry, buffers);
  launcher.launch(wide::walk_lines<Spec>, wide::blocks_for(tensors.view), Thread<Spec>::kThreads, wide::Walker<Spec>::kSharedBytes);
  return launcher.outcome();
}

}  // namespace gpuscan
