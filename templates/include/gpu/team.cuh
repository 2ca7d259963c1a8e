// Tree order across tiles: a decoupled look-back with a fixed order of combining. A team of
// lanes serves one line of a tile. Above the tiles, the tree is taken kTeam children at a time, one a lane.
//
// Each tile publishes one total: that of the highest node that ends with it. Unlike CUB's look-back, it
// never publishes a prefix. A total waits only for totals of lower levels, so no chain of waits runs the
// length of a line.
#pragma once
#include "tile.cuh"
#include "warp.cuh"

namespace gpuscan {

template <class Spec> struct Team {
  using Shape = typename Spec::Shape;
  using E = Elements<Spec>;
  using State = StateOf<Spec>;
  using Members = Lanes<Spec, Shape::kTeam>;
  static constexpr int kSize = Shape::kTeam, kLevels = max(Spec::kLevels, 1), kWords = Words32<State>::kCount;
  static constexpr int kBits = (kSize > 1) + (kSize > 2) + (kSize > 4) + (kSize > 8) + (kSize > 16);
  static constexpr int kSlotLines = Shape::kPacked > 0 ? Shape::kPacked : Shape::kLines;
  // The tiles of a scan all poll, and would contend for a shared 128-byte line.
  static constexpr int kSlotAlign = !Spec::kReduce || Spec::kOffsets ? 16 : 1;
  static constexpr int kSlotWords = (kSlotLines * Spec::kStateWords + kSlotAlign - 1) / kSlotAlign * kSlotAlign;
  // The cost of polling is in the number of requests, so aligned pairs of words are loaded together.
  static constexpr int kPaired = kSlotWords % 2 == 0 && (kWords % 2 == 0 || kSlotLines == 1) ? kWords / 2 * 2 : 0;
  static_assert(kWords <= Spec::kStateWords, "the planner underestimated the state");

  const Tile<Spec>& tile;
  const unsigned line = threadIdx.x / kSize, member = threadIdx.x % kSize;

  GPUSCAN_INLINE explicit Team(const Tile<Spec>& tile) : tile(tile) {}

  // A warp's lanes agree on this, so a team may use warp-wide shuffles. Taking one lane's answer shows
  // that to the compiler, which would otherwise guard each of them against divergence.
  GPUSCAN_INLINE bool exists() const { return Shape::kLines * kSize >= Shape::kThreads || from_lane(line, 0) < Shape::kLines; }
  // A packed tile has teams for columns that the tensor lacks. They shuffle, but touch no slot.
  GPUSCAN_INLINE bool is_idle() const { return Shape::kPacked > 0 && line >= kSlotLines; }
  GPUSCAN_INLINE int row() const { return line / Shape::kColumns; }
  GPUSCAN_INLINE int column() const { return line % Shape::kColumns; }
  GPUSCAN_INLINE State initial() const { return {E::initial(tile.global_at(row(), column()))}; }

  // A node of this level spans kSize^(level + 1) tiles; this tile lies in its digit-th child.
  GPUSCAN_INLINE unsigned digit(int level) const { return (tile.step >> level * kBits) % kSize; }

  // Where the tile `back` steps earlier publishes this line's total. For a later tile, `back` wraps round.
  GPUSCAN_INLINE Word* slot(unsigned back) const {
    const unsigned number = tile.number - back * (Shape::kColumns > 1 ? tile.args.column_tiles.value : 1);
    return tile.args.template in_scratch<Word>(tile.args.slots_at) + size_t(number) * kSlotWords +
           line * kWords;
  }

  // Every word carries the call's tag beside 32 bits of the total, so no fence is needed.
  GPUSCAN_INLINE void publish(State total) const {
    const Words32<State> words32(total);
    if (member != 0 || is_idle()) return;
    const auto word = [&](int i) { return paired(words32.at[i], tile.args.tag); };
#pragma unroll
    for (int i = 0; i < kPaired; i += 2) store_relaxed(slot(0) + i, word(i), word(i + 1));
#pragma unroll
    for (int i = kPaired; i < kWords; ++i) store_relaxed(slot(0) + i, word(i));
  }

  // The words last read from a slot. `start_poll` only starts the read, and `is_ready` waits for it.
  struct Poll {
    Word words[kWords];

    GPUSCAN_INLINE State total() const {
      Words32<State> words32;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words32.at[i] = unsigned(words[i]);
      return words32.value();
    }
  };

  GPUSCAN_INLINE void start_poll(Poll& seen, unsigned back, bool wanted) const {
    wanted &= !is_idle();
#pragma unroll
    for (int i = 0; i < kPaired; i += 2) load_relaxed_if(wanted, seen.words[i], seen.words[i + 1], slot(back) + i);
#pragma unroll
    for (int i = kPaired; i < kWords; ++i) load_relaxed_if(wanted, seen.words[i], slot(back) + i);
  }

  GPUSCAN_INLINE bool is_ready(const Poll& seen) const {
    bool ready = true;
#pragma unroll
    for (int i = 0; i < kWords; ++i) ready &= unsigned(seen.words[i] >> 32) == unsigned(tile.args.tag);
    return ready | is_idle();
  }

  GPUSCAN_INLINE State await(unsigned back) const {
    Poll seen{};
    do start_poll(seen, back, true);
    while (!is_ready(seen));
    return seen.total();
  }

  // How far back the last tile of this member's child is.
  GPUSCAN_INLINE unsigned back_to_child(int level) const {
    const int shift = level * kBits;
    return tile.step + 1 - (((tile.step >> shift) - digit(level) + member + 1) << shift);
  }

  // Goes up the levels from the tile's total, and publishes on the way. `join(level, child, total)` gets each
  // earlier child in its member, and gives the next total. A round trip to L2 is slow under load, so the
  // levels' polls travel together.
  template <bool kPublish, class Join> GPUSCAN_INLINE State climb(State total, bool to_root, Join join) const {
    Poll seen[kLevels] = {};
    bool closes = kPublish && !tile.is_last();  // it ends every node that it has climbed to, and has yet to publish
    auto is_missing = [&](int level) { return (member < digit(level)) & !is_ready(seen[level]); };
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      if (closes && digit(level) != kSize - 1) {
        publish(total);
        closes = false;
      }
      if (!closes && !to_root) break;
      while (__any_sync(0xffffffffu, is_missing(level))) {
        bool missing[kLevels];
#pragma unroll
        for (int above = level; above < kLevels; ++above)
          missing[above] = is_missing(above) & (to_root || above == level);
#pragma unroll
        for (int above = level; above < kLevels; ++above) start_poll(seen[above], back_to_child(above), missing[above]);
      }
      total = join(level, E::either(member < digit(level), seen[level].total(), total), total);
    }
    return total;
  }

  // Publishes this tile's share of a reduction. With `to_root`, it returns the total of the whole line.
  GPUSCAN_INLINE State total_of_line(State total, bool to_root) const {
    return climb<true>(total, to_root, [&](int level, State child, State) GPUSCAN_INLINE_LAMBDA {
      return Members::total(E::or_identity(member <= digit(level), child));
    });
  }

  // The total of a whole line whose tiles form a cluster. They run together, so each may wait for later ones.
  GPUSCAN_INLINE State total_of_cluster(State own) const {
    const bool has_tile = member < tile.args.steps.value;
    publish(own);
    const State total = await(tile.step - (has_tile ? member : tile.step));
    return Members::total(E::or_identity(has_tile, total));
  }

  // The line's prefix in front of this tile, and through it.
  template <bool kPublish = true> GPUSCAN_INLINE Prefixes<Spec> look_back(State total) const {
    if constexpr (Spec::kSegmented) {
      // Nothing before a restart matters, so with short segments the nearest total is enough.
      if (tile.step > 0 && __all_sync(0xffffffffu, total.restarts | is_idle())) {
        publish(total);
        const State before = await(1);
        if (__all_sync(0xffffffffu, before.restarts | is_idle())) return {before, total};
      }
    }
    // The climb turns `total` into that of the largest node that ends with this tile, which has `span` tiles.
    const unsigned span = (tile.step + 1) & ~tile.step;
    State nodes[kLevels];
    total = climb<kPublish>(total, true, [&](int level, State child, State so_far) GPUSCAN_INLINE_LAMBDA {
      nodes[level] = Members::sweep_up(child, digit(level) + 1);
      return span >> level * kBits ? Members::from_member(nodes[level], digit(level)) : so_far;
    });
    // Each set bit of the step stands for a node in front of the tile. The largest comes first.
    State before = initial(), before_span = before;
#pragma unroll
    for (int bit = min(kLevels * kBits, 31) - 1; bit >= 0; --bit) {
      const int level = bit / max(kBits, 1), bit_of_digit = bit - level * kBits;
      const State node = Members::from_member(nodes[level], (digit(level) & -(1u << bit_of_digit)) - 1);
      if (tile.step >> bit & 1) {
        before = E::combine(before, node);
        if (span >> bit == 0) before_span = before;
      }
    }
    return {before, E::combine(before_span, total)};
  }
};

}  // namespace gpuscan
