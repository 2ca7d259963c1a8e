// Tree order across tiles. A team of lanes serves one line of a tile; above the tiles the tree
// is taken kTeam children at a time, one a lane.
//
// Each tile publishes one total: that of the highest such node it is the last tile of. Totals
// wait only for totals of lower levels, never for a prefix, so no wait runs the length of a line.
#pragma once
#include "tile.cuh"
#include "warp.cuh"

namespace gpuscan {

template <class Call> struct Team {
  using Shape = typename Call::Shape;
  using E = Elements<Call>;
  using State = StateOf<Call>;
  static constexpr int kSize = Shape::kTeam, kPieces = Pieces<State>::kCount;
  static constexpr int kBits = (kSize > 1) + (kSize > 2) + (kSize > 4) + (kSize > 8) + (kSize > 16);
  // Tiles that shared a 128-byte line would contend for it.
  static constexpr int kSlotWords = (Shape::kLines * Call::kStateWords + 15) / 16 * 16;
  static_assert(kPieces <= Call::kStateWords, "the planner underestimated the state");

  const Tile<Call>& tile;
  const unsigned line = threadIdx.x / kSize, member = threadIdx.x % kSize;

  GPUSCAN_INLINE explicit Team(const Tile<Call>& tile) : tile(tile) {}

  // Whole warps are in teams or not.
  GPUSCAN_INLINE bool exists() const { return line < Shape::kLines; }
  GPUSCAN_INLINE int row() const { return line / Shape::kColumns; }
  GPUSCAN_INLINE int column() const { return line % Shape::kColumns; }
  GPUSCAN_INLINE State initial() const { return {E::initial(tile.cell(row(), column()))}; }

  // At level `shift`, a node spans 2^shift tiles; this tile lies in the digit-th child.
  GPUSCAN_INLINE unsigned digit(int shift) const { return (tile.step >> shift) % kSize; }

  GPUSCAN_INLINE Word* slot(unsigned step) const {
    const unsigned number = tile.number - (tile.step - step) * unsigned(tile.args.column_tiles.value);
    return tile.args.template in_scratch<Word>(tile.args.slots_at) + size_t(number) * kSlotWords +
           line * kPieces;
  }

  // Every word carries the call's tag beside its piece, so no fence is needed.
  GPUSCAN_INLINE void publish(State total) const {
    const Pieces<State> pieces(total);
    if (member != 0) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) store_relaxed(slot(tile.step) + i, tile.args.tag << 32 | pieces.at[i]);
  }

  GPUSCAN_INLINE State await(unsigned step) const {
    const Word* words = slot(step);
    Pieces<State> pieces;
    for (bool ready = false; !ready;) {
      ready = true;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const Word word = load_relaxed(words + i);
        pieces.at[i] = unsigned(word);
        ready &= unsigned(word >> 32) == unsigned(tile.args.tag);
      }
    }
    return pieces.value();
  }

  // Each member's child of this tile's node; later children count as the identity.
  GPUSCAN_INLINE State child(int shift, State own) const {
    const unsigned mine = digit(shift);
    if (member < mine) return await((((tile.step >> shift) - mine + member + 1) << shift) - 1);
    return member == mine ? own : E::identity();
  }

  // From the tile's total to the one it publishes, or with `to_root` to that of the whole line.
  GPUSCAN_INLINE State climb(State total, bool to_root = false) const {
    for (int shift = 0; to_root ? Word(tile.step) >> shift != 0 : digit(shift) == kSize - 1; shift += kBits)
      total = sweep_up<Call, kSize>(child(shift, total));
    return total;
  }

  // The tile's span, given what climb returned. Above that total's level only `begin` is right;
  // that level sets `end`, and below it the tile is a last child and inherits it.
  GPUSCAN_INLINE Span<Call> descend(State climbed) const {
    Span<Call> span{initial(), climbed};
    for (int shift = (31 - __clz(tile.step + 1)) / kBits * kBits; shift >= 0; shift -= kBits) {
      const int lane = threadIdx.x % 32 - member + digit(shift);
      span = from_lane(sweep_down<Call, kSize>(child(shift, climbed), span), lane);
    }
    return span;
  }
};

}  // namespace gpuscan
