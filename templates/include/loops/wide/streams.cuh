// A stream brings one operand's elements to the threads, or takes them away. The kernel calls:
//
//   fetch        to start loading the next tile into registers
//   receive      when that tile's turn has come
//   read, write  in the phase that the stream serves; `read_entry` and `write_wide` if it is wide
//   commit       for each batch of an unrolled chunk's steps, while it takes the next
//   flush        after the tile's last phase
//   flush_block  after that, once the block has met
//
// An unrolled chunk keeps what it would store to shared memory until `commit`. The compiler cannot
// move a load ahead of such a store, so each step would otherwise wait for the one before.
#pragma once
#include "thread.cuh"

namespace gpuscan::wide {

// A step: position k of the chunk that begins at `first` in the tile that begins at `offset`.
struct Step {
  int offset, first, k;

  GPUSCAN_INLINE int in_tile() const { return first + k; }
};

// A Window that is a whole tile, whose contiguous operands are aligned. It moves without branches.
template <class Spec> struct WholeWindow {
  int offset;
  static constexpr int begin = 0, end = Spec::kPositions;
};

// The defaults. O only keeps the bases distinct.
template <class Spec, class O> struct Idle {
  struct Shared {};
  struct Waiting {};
  const Thread<Spec>& thread;

  GPUSCAN_INLINE bool is_aligned() const { return true; }
  template <class W> GPUSCAN_INLINE void fetch(W) {}
  template <class S> GPUSCAN_INLINE void receive(S&) {}
  template <class S> GPUSCAN_INLINE void commit(S&, const Waiting&, Step, NanWatch&) {}
  template <class W> GPUSCAN_INLINE void flush(W) {}
  template <class S> GPUSCAN_INLINE void flush_block(S&, Window) {}
};

// A line of an operand in global memory.
template <class Spec, class O> struct Strided {
  char* const origin;
  const typename Spec::Stride stride;

  GPUSCAN_INLINE Strided(const Thread<Spec>& thread, char* origin)
      : origin(opaque(origin)), stride(O::kLayout == Layout::along_positions ? 1 : thread.tensors.view.strides[O::kIndex].position[0]) {}

  GPUSCAN_INLINE char* at(int entry) const { return origin + Index(stride) * entry * sizeof(typename O::Type); }
  // With a 32-bit stride, each of a few constant `more` takes one instruction.
  GPUSCAN_INLINE char* at(int entry, int more) const { return opaque(at(entry)) + Index(stride) * (more * int(sizeof(typename O::Type))); }
};

// Rows of shared memory lie an odd number of vectors apart, which spreads them over the banks.
template <class T, int kCount> struct alignas(16) PaddedRow {
  T at[kCount];
  unsigned char padding[(covering(kCount * sizeof(T), 16) + 1 | 1) * 16 - kCount * sizeof(T)];
};

// The thread's entry n of a wide component. It loads a whole vector, which the compiler then shares
// among the entries.
template <class Spec, class O, int kComponent, bool kIsGlobal, class T>
GPUSCAN_INLINE T load_entry(const Thread<Spec>& thread, const T* element, int n) {
  constexpr int kReals = kRealsInAnEntry<Spec, O>;
  constexpr int kTogether = min(Thread<Spec>::kRun, max(16 / int(kReals * sizeof(T)), 1));
  using Piece = Vector<T, kTogether * kReals>;
  const T* const from = element + place_of<Spec, O>(kComponent / kReals * kReals, thread.entry(n / kTogether * kTogether));
  const Piece piece = kIsGlobal ? load_read_only<Piece>(from) : *reinterpret_cast<const Piece*>(from);
  return piece.at[n % kTogether * kReals + kComponent % kReals];
}

// An input that is the same at every step, in registers.
template <class Spec, class O> struct Constant : Idle<Spec, O> {
  using Idle<Spec, O>::thread;
  static constexpr int kEntries = Thread<Spec>::kEntries, kRows = kComponents<typename O::Type> / Spec::kWidth;
  Either<kIsWide<Spec, O>, Pack<Pack<Component<O>, kEntries>, max(kRows, 1)>, typename O::Type> held{};

  GPUSCAN_INLINE explicit Constant(const Thread<Spec>& owner) : Idle<Spec, O>{owner} {
    if (!kIsInput<O> || (O::kIndexing == Indexing::own && thread.tensors.view.length == 0)) return;
    if constexpr (kIsWide<Spec, O>) {
      const auto* element = reinterpret_cast<const Component<O>*>(thread.template address_at<O>(0));
#pragma unroll
      for (int n = 0; n < kRows * kEntries; ++n)
        held.at[n / kEntries].at[n % kEntries] = element[place_of<Spec, O>(n / kEntries, thread.entry(n % kEntries))];
    } else {
      held = thread.template global_at<O>(0).template read<O>();
    }
  }

  template <class Where> GPUSCAN_INLINE const auto& read(Where) const { return held; }
  template <int kComponent, class S> GPUSCAN_INLINE auto read_entry(S&, Step, int n) const { return held.at[kComponent].at[n]; }
};

// Straight from or to global memory, in the step itself. It takes any strides.
template <class Spec, class O> struct Direct : Idle<Spec, O> {
  using T = typename O::Type;
  using Idle<Spec, O>::thread;
  static constexpr int kEntries = Thread<Spec>::kEntries;
  const Strided<Spec, O> line{thread, thread.template address_at<O>(0)};

  GPUSCAN_INLINE explicit Direct(const Thread<Spec>& owner) : Idle<Spec, O>{owner} {}

  GPUSCAN_INLINE char* address(Step step) const {
    if constexpr (O::kLayout == Layout::per_line) return thread.template address_at<O>(0);  // late, to spare registers
    return line.at(unsigned(step.offset + step.first) / kPositionsPerEntry<Spec, O>, step.k);
  }

  template <class W> GPUSCAN_INLINE void fetch(W window) const {
    if constexpr (kIsInput<O> && O::kIndexing == Indexing::own) {
#pragma unroll 1
      for (int k = window.begin + thread.lane; k < window.end; k += Spec::kLanes)
        for (int at = 0; at < sizeof(T); at += 128) prefetch_to_l2(address({window.offset, k, 0}) + at);
    }
  }

  GPUSCAN_INLINE T read(Step step) const { return load_read_only<T>(address(step)); }

  template <int kComponent, class S> GPUSCAN_INLINE auto read_entry(S&, Step step, int n) const {
    return load_entry<Spec, O, kComponent, true>(thread, reinterpret_cast<const Component<O>*>(address(step)), n);
  }

  GPUSCAN_INLINE bool writes() const { return thread.exists && thread.segment.template writes<Spec, O>(); }

  template <class S> GPUSCAN_INLINE void write(S&, Step step, T value) const {
    if (writes() && thread.lane == 0) store_element(address(step), value);
  }

  template <int kComponent, class Value> GPUSCAN_INLINE void write_wide(Step step, const Pack<Value, kEntries>& values) const {
    constexpr int kTogether = kRealsInAnEntry<Spec, O> > 1 ? 1 : min(Thread<Spec>::kRun, 16 / int(sizeof(Component<O>)));
    using Piece = Vector<Component<O>, kTogether>;
#pragma unroll
    for (int first = 0; first < kEntries; first += kTogether) {
      Piece piece;
#pragma unroll
      for (int n = 0; n < kTogether; ++n) piece.at[n] = cast<Component<O>>(values.at[first + n]);
      auto* const to = reinterpret_cast<Component<O>*>(address(step)) + place_of<Spec, O>(kComponent, thread.first_entry + first);
      store_if(writes() && thread.has_entry(first), reinterpret_cast<Piece*>(to), piece);
    }
  }
};

// A wide input that all the block's lines share. Their threads fetch and widen each tile together.
template <class Spec, class O> struct Broadcast : Idle<Spec, O> {
  using Idle<Spec, O>::thread;
  static constexpr int kCount = kComponents<typename O::Type>, kThreads = Thread<Spec>::kThreads;
  static constexpr int kTogether = min(kCount & -kCount, 4), kPieces = kCount / kTogether;
  static constexpr int kTurns = covering(Spec::kPositions * kPieces, kThreads);
  using Piece = Vector<Component<O>, kTogether>;

  struct Shared {
    alignas(16) Vector<Widened<O>, kTogether> pieces[Spec::kPositions * kPieces];
  };
  const Strided<Spec, O> line{thread, thread.template address_for_block<O>()};
  Bytes<sizeof(Piece)> fetched[kTurns] = {};  // as words, since unpacking them would wait for the load

  GPUSCAN_INLINE explicit Broadcast(const Thread<Spec>& owner) : Idle<Spec, O>{owner} {}

  template <class W> GPUSCAN_INLINE void fetch(W window) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int k = (turn * kThreads + threadIdx.x) / kPieces, piece = (turn * kThreads + threadIdx.x) % kPieces;
      const char* const from = line.at(window.offset + k) + piece * sizeof(Piece);
      if (k >= window.begin && k < window.end) fetched[turn] = load_read_only<Bytes<sizeof(Piece)>>(from);
    }
  }

  GPUSCAN_INLINE void receive(Shared& shared) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      Vector<Widened<O>, kTogether> widened;
#pragma unroll
      for (int n = 0; n < kTogether; ++n) widened.at[n] = widen(bit_cast<Piece>(fetched[turn]).at[n]);
      const int place = turn * kThreads + threadIdx.x;
      if (Spec::kPositions * kPieces % kThreads == 0 || place < Spec::kPositions * kPieces) shared.pieces[place] = widened;
    }
  }

  template <int kComponent> GPUSCAN_INLINE auto read_entry(const Shared& shared, Step step, int n) const {
    return load_entry<Spec, O, kComponent, false>(thread, shared.pieces[step.in_tile() * kPieces].at, n);
  }
};

// A scalar operand of the first or the last phase, in which each lane takes its own positions. Where
// those are contiguous and aligned, they move as one vector.
template <class Spec, class O> struct OwnPositions : Idle<Spec, O> {
  using T = typename O::Type;
  using Idle<Spec, O>::thread;
  static constexpr int kOwn = Thread<Spec>::kOwn;
  static constexpr bool kIsContiguous = O::kLayout == Layout::along_positions;
  using Elements = Pack<T, kOwn>;
  using Words = Bytes<sizeof(Elements)>;
  using Fetched = Either<kIsContiguous, Words, Elements>;

  const Strided<Spec, O> line{thread, thread.template address_at<O>(thread.first_own)};
  Fetched fetched{}, received;
  Elements written;

  GPUSCAN_INLINE explicit OwnPositions(const Thread<Spec>& owner) : Idle<Spec, O>{owner} {}

  GPUSCAN_INLINE bool is_aligned() const { return !kIsContiguous || size_t(line.origin) % alignof(Words) == 0; }

  GPUSCAN_INLINE bool has(Window window, int n) const { return unsigned(thread.first_own + n - window.begin) < window.end - window.begin; }
  GPUSCAN_INLINE bool has(WholeWindow<Spec>, int) const { return thread.has_own_positions(); }
  template <class W> GPUSCAN_INLINE bool is_one_vector(W window) const {
    return kIsContiguous && has(window, 0) && has(window, kOwn - 1) && (!kSame<W, Window> || is_aligned());
  }

  template <class W> GPUSCAN_INLINE void fetch(W window) {
    if constexpr (kIsInput<O>) {
      if constexpr (kIsContiguous)
        if (is_one_vector(window)) return void(fetched = load_read_only<Words>(line.at(window.offset, 0)));
      auto elements = bit_cast<Elements>(fetched);
#pragma unroll
      for (int n = 0; n < kOwn; ++n)
        if (has(window, n)) elements.at[n] = load_read_only<T>(line.at(window.offset, n));
      fetched = bit_cast<Fetched>(elements);
    }
  }

  template <class S> GPUSCAN_INLINE void receive(S&) {
    if constexpr (kIsInput<O>) received = fetched;
  }

  GPUSCAN_INLINE T read(int n) const {
    Fetched copy = received;
    // Or the compiler would hold the elements unpacked from the first phase to the last.
    if constexpr (kIsContiguous && sizeof(T) < 4 && sizeof(Words) >= 4) asm volatile("" : "+r"(copy.at[n * sizeof(T) / 4]));
    return bit_cast<Elements>(copy).at[n];
  }
  template <class S> GPUSCAN_INLINE void write(S&, int n, T value) { written.at[n] = value; }

  template <class W> GPUSCAN_INLINE void flush(W window) const {
    if constexpr (kIsOutput<O>) {
      if (is_one_vector(window)) return store_pieces(line.at(window.offset, 0), bit_cast<Words>(written), thread.exists);
#pragma unroll
      for (int n = 0; n < kOwn; ++n) store_pieces(line.at(window.offset, n), written.at[n], thread.exists && has(window, n));
    }
  }

  template <class Value> static GPUSCAN_INLINE void store_pieces(char* to, Value value, bool is_wanted) {
    using Piece = Bytes<alignment_of(sizeof value)>;
    const auto pieces = bit_cast<Pack<Piece, sizeof value / sizeof(Piece)>>(value);
#pragma unroll
    for (int n = 0; n < sizeof value / sizeof(Piece); ++n) store_if(is_wanted, reinterpret_cast<Piece*>(to) + n, pieces.at[n]);
  }
};

}  // namespace gpuscan::wide
