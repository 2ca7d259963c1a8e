// Streams for an operand whose lines are contiguous in memory. A tile has a row for each lane in
// shared memory, and the warp moves those together, so that its accesses are coalesced.
#pragma once
#include "streams.cuh"

namespace gpuscan {

// One lane's row of a tile, for the other lanes to see. The table of them begins shared memory.
struct alignas(16) Row {
  char* address;
  int begin, end;  // the bytes from there that belong to the lane's segment
};

template <class Spec, class O> struct Rows : Idle<O> {
  using T = typename O::Type;
  static constexpr int kSize = sizeof(T), kRowBytes = Spec::kPositions * kSize, kChunkBytes = Spec::kChunk * kSize;
  static constexpr int kSharedAt = Spec::kSharedAt[O::kIndex], kPitch = Spec::kPitches[O::kIndex];
  using Words = Vector<unsigned, kChunkBytes / 4>;

  const Lane<Spec>& lane;
  char* const origin = lane.template first_address<O>();
  // Whether every row of every tile begins at a multiple of 16 bytes.
  const bool is_aligned = __all_sync(0xffffffffu, size_t(origin) % 16 == 0);
  unsigned char* chunk;
  T held[Spec::kChunk];

  GPUSCAN_INLINE explicit Rows(const Lane<Spec>& lane) : lane(lane) {}

  GPUSCAN_INLINE Bytes<16>* table() const { return reinterpret_cast<Bytes<16>*>(lane.shared); }
  GPUSCAN_INLINE unsigned char* row_in(int stage, int row) const { return lane.shared + kSharedAt + (stage * 32 + row) * kPitch; }

  struct Piece {
    Row row;
    int at;  // in bytes from the row's address
    unsigned char* in_shared;
  };

  // Cuts the rows into pieces of kUnit bytes, with consecutive pieces on consecutive lanes. `move` gets
  // a few at a time, so that their reads of shared memory overlap.
  template <int kUnit, class Move> GPUSCAN_INLINE void for_pieces(int stage, Move move) const {
    constexpr unsigned kPieces = kRowBytes / kUnit;
    // Where 32 pieces are whole rows, or a row is whole turns, most of each address is a constant.
    auto visit = [&](unsigned turn) {
      unsigned row = (turn * 32 + lane.number) / kPieces, piece = (turn * 32 + lane.number) % kPieces;
      if constexpr (32 % kPieces == 0) row = turn * (32 / kPieces) + lane.number / kPieces, piece = lane.number % kPieces;
      if constexpr (kPieces % 32 == 0) row = turn / (kPieces / 32), piece = turn % (kPieces / 32) * 32 + lane.number;
      return Piece{bit_cast<Row>(table()[row]), int(piece * kUnit), row_in(stage, row) + piece * kUnit};
    };
    constexpr int kTogether = min(kPieces & -kPieces, 8u);
#pragma unroll 1
    for (unsigned first = 0; first < kPieces / kTogether; ++first) {
      Piece pieces[kTogether];
#pragma unroll
      for (int n = 0; n < kTogether; ++n) pieces[n] = visit(first * kTogether + n);
      move(pieces);
    }
  }

  GPUSCAN_INLINE void publish(Row row) const {
    __syncwarp();  // until all lanes are done with the table, and with their rows
    table()[lane.number] = bit_cast<Bytes<16>>(row);
    __syncwarp();
  }
};

template <class Spec, class O> struct Stream<Spec, O, Layout::along_positions, false> : Rows<Spec, O> {
  using R = Rows<Spec, O>;
  using T = typename O::Type;
  static constexpr int kSize = R::kSize;

  // Copies move aligned words at least, so a row of smaller elements may begin within its first.
  const int skipped = kSize % 4 ? size_t(this->origin) % 4 : 0;

  using R::R;

  template <int kUnit> GPUSCAN_INLINE void copy(int stage) const {
    this->template for_pieces<kUnit>(stage, [](const auto& pieces) {
#pragma unroll
      for (const auto& [row, at, in_shared] : pieces)
        fetch_piece<kUnit, true>(in_shared, row.address + at, (at + kUnit > row.begin) & (at < row.end));
    });
  }

  GPUSCAN_INLINE void fetch(Window window, int stage) {
    constexpr int kLeastUnit = max(alignment_of(kSize), 4);
    const int end = window.begin < window.end ? window.end * kSize + skipped : 0, unit = this->is_aligned ? 16 : kLeastUnit;
    Row own{this->origin + Index(window.offset) * kSize - skipped, window.begin * kSize + skipped, end};
    if (own.address + ((end + unit - 1) & -unit) > end_of_tensor<O>(this->lane)) own.end &= -unit;
    this->publish(own);
    unsigned char* const own_row = this->row_in(stage, this->lane.number);
    fetch_bytes(own_row, own.address, max(own.begin, own.end), end);
    if (this->is_aligned) return copy<16>(stage);
    copy<kLeastUnit>(stage);
    if constexpr (kSize % 4 != 0) fetch_piece<4, true>(own_row + R::kRowBytes, own.address + R::kRowBytes, own.end > R::kRowBytes);
  }

  template <bool kUnrolled> GPUSCAN_INLINE void open(Window, int stage, int first) {
    this->chunk = this->row_in(stage, this->lane.number) + first * kSize;
    if constexpr (kUnrolled) {
      auto words = *reinterpret_cast<const typename R::Words*>(this->chunk);
      if constexpr (kSize % 4 != 0) {
        constexpr int kWords = R::kChunkBytes / 4;
        const unsigned after = reinterpret_cast<const unsigned*>(this->chunk)[kWords];
#pragma unroll
        for (int n = 0; n < kWords; ++n) words.at[n] = shifted_down(words.at[n], n + 1 < kWords ? words.at[n + 1] : after, 8 * skipped);
      }
      memcpy(this->held, &words, sizeof words);
    }
  }

  template <bool kUnrolled> GPUSCAN_INLINE T read(int k) const {
    if constexpr (kUnrolled) return this->held[k];
    else return load_element<T>(this->chunk + skipped + k * kSize);
  }
};

template <class Spec, class O> struct Stream<Spec, O, Layout::along_positions, true> : Rows<Spec, O> {
  using R = Rows<Spec, O>;
  using T = typename O::Type;
  static constexpr int kSize = R::kSize, kLeastUnit = alignment_of(kSize);

  using R::R;

  template <bool> GPUSCAN_INLINE void open(Window, int, int first) {
    this->chunk = this->row_in(0, this->lane.number) + first * kSize;
  }

  template <bool kUnrolled> GPUSCAN_INLINE void write(int k, T value) {
    if constexpr (kUnrolled) this->held[k] = value;
    else store_element(this->chunk + k * kSize, value);
  }

  template <bool kUnrolled> GPUSCAN_INLINE void close() const {
    if constexpr (kUnrolled) {
      typename R::Words words;
      memcpy(&words, this->held, sizeof words);
      *reinterpret_cast<typename R::Words*>(this->chunk) = words;
    }
  }

  // Stores each piece that lies wholly within its segment.
  template <int kUnit> GPUSCAN_INLINE void store() const {
    this->template for_pieces<kUnit>(0, [](const auto& pieces) {
      Bytes<kUnit> values[sizeof pieces / sizeof pieces[0]], *value = values;
#pragma unroll
      for (const auto& piece : pieces) *value++ = *reinterpret_cast<const Bytes<kUnit>*>(piece.in_shared);
      value = values;
#pragma unroll
      for (const auto& [row, at, in_shared] : pieces)
        store_if((at >= row.begin) & (at + kUnit <= row.end), reinterpret_cast<Bytes<kUnit>*>(row.address + at), *value++);
    });
  }

  GPUSCAN_INLINE void flush(Window window) const {
    const Row own{this->origin + Index(window.offset) * kSize, window.begin * kSize, this->lane.exists ? window.end * kSize : 0};
    this->publish(own);
    if (this->is_aligned) {
      store<16>();
      // A segment may begin or end within a piece. Its own lane stores what is left there.
      const int head_end = min((own.begin + 15) & -16, own.end), tail_begin = max(own.end & -16, head_end);
      const unsigned char* from = this->row_in(0, this->lane.number);
#pragma unroll 1
      for (int at = own.begin < head_end ? own.begin : tail_begin; at < own.end;) {
        store_if(true, reinterpret_cast<Bytes<kLeastUnit>*>(own.address + at), *reinterpret_cast<const Bytes<kLeastUnit>*>(from + at));
        at = at + kLeastUnit == head_end ? tail_begin : at + kLeastUnit;
      }
    } else {
      store<kLeastUnit>();
    }
    __syncwarp();  // until the rows have been read, and may be written again
  }
};

}  // namespace gpuscan
