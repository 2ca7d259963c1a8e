// Makes the buffers of a tile. Where memory already has the tile's order, it serves as the buffer;
// any other is copied.
#pragma once
#include "boxes.h"
#include "problem.h"

namespace gpuscan::cpu {

class TileBuffers {
  struct Own {
    char* copy;
    bool is_cleared, serves_whole_tiles;
    Index pitch;         // of a whole tile's memory
    Index lowest, runs;  // of a whole tile's memory: where it begins, and in how many runs it lies
  };

  // Of a tile's positions.
  struct Range {
    int begin, end;
  };

  const Problem& problem;
  const Kernel& kernel = problem.kernel;
  const Tile whole;
  const int static_mask = problem.operand_in(Role::static_mask);  // what it drops must not be read
  Own* const own;

  // Those that the operand has something for.
  Range range_of(int n, const Tile& tile) const {
    const OperandKind& kind = kernel.operands[n];
    const int ahead = kernel.reverses ? -kind.shift : kind.shift,
              end = tile.positions_of(problem.length_of(n) - max(ahead, 0));
    if (kind.indexing == Indexing::last) return {int(min(problem.results - 1 - tile.start, end)), end};
    return {ahead < 0 && tile.start == 0, kind.is_per_line && kind.role != Role::outputs ? tile.positions : end};
  }

  // From memory to the operand's copy. It ends early where one stride stops serving its positions.
  GPUSCAN_OUTLINED Box box(int n, const Tile& tile, Range range) const {
    const Index* stride = problem.strides(n);
    const Index size = kernel.operands[n].size, across = tile.columns * size, step = tile.start + range.begin;
    const Index axis = problem.positions.sizes[0];
    Index count = range.end - range.begin;
    if (problem.positions.rank > 1) count = min(count, axis - step % axis);
    if (problem.is_gathered(n)) count = min(count, 1);
    return {own[n].copy + range.begin * across, problem.address(n, tile.first, step), size,
            {{tile.columns, size, stride[Problem::kColumn] * size},
             {count, across, stride[problem.positions.first] * (kernel.reverses ? -size : size)},
             {tile.rows, tile.positions * across, stride[Problem::kRow] * size}}};
  }

  bool serves_as_buffer(Box box, const Tile& tile) const {
    // `copy_kept` reads a static mask's buffer as if it had no gaps.
    const bool takes_any_pitch = tile.rows == 1 && tile.columns > 1 && problem.leaves_of(tile) && static_mask < 0;
    if (takes_any_pitch) box.sides[1].to = box.sides[1].from;
    bool is_same = box.sides[1].count == tile.positions;
    for (const Box::Side& side : box.sides) is_same &= side.count == 1 || side.to == side.from;
    return is_same;
  }

  // With groups: gathers an input, or scatters an output.
  GPUSCAN_OUTLINED void copy_in_order(int n, const Tile& tile, Range range, bool stores) const {
    Box one = box(n, tile, range);
    const Index across = one.sides[1].to, bytes = tile.columns * one.size;
    const bool is_one_run = tile.rows == 1 && (tile.columns == 1 || one.sides[0].from == one.size);
    for (int position = range.begin; position < range.end; ++position, one.to += across) {
      one.from = problem.address(n, tile.first, tile.start + position);
      if (!is_one_run) copy(stores ? one.turned_round() : one);
      else copy_run(stores ? one.from : one.to, stores ? one.to : one.from, bytes);
    }
  }

  // It also sets the buffer's pitch.
  GPUSCAN_OUTLINED char* loaded(int n, const Tile& tile) {
    const OperandKind& kind = kernel.operands[n];
    buffers[n].pitch = tile.columns * kind.size;
    // A look-up in a table of no segments is made all the same, and its result is dropped.
    if (kind.indexing == Indexing::segment && problem.segments == 0) return buffers[n] = {}, own[n].copy;
    if (kind.role == Role::offsets || kind.indexing == Indexing::segment)
      return problem.address(n, tile.first, kernel.reverses ? problem.length - 1 : 0);  // lowest in memory
    Range range = range_of(n, tile);
    const Box first = box(n, tile, range);
    const bool skips_dropped =
        static_mask >= 0 && kind.role == Role::inputs && kind.indexing == Indexing::own && !kind.is_per_line;
    if (serves_as_buffer(first, tile) && !skips_dropped) return buffers[n].pitch = first.sides[1].from, first.from;
    if (kind.role == Role::outputs) return own[n].copy;
    // Past the end of a line a buffer may hold any element, but not stray bytes: denormals are slow.
    if (!own[n].is_cleared) memset(own[n].copy, 0, whole.size() * kind.size), own[n].is_cleared = true;
    if (problem.is_gathered(n) && !skips_dropped) return copy_in_order(n, tile, range, false), own[n].copy;
    for (Box part = first; range.begin < range.end; part = range.begin < range.end ? box(n, tile, range) : part) {
      skips_dropped ? copy_kept(part, own[n].copy, buffers[static_mask].data) : copy(part);
      range.begin += part.sides[1].count;
    }
    return own[n].copy;
  }

  // What a kernel needs to prefetch a whole tile.
  void find_runs(int n, Box box) {
    Prefetch& ahead = buffers[n].ahead;
    ahead.run_bytes = box.size;
    for (Box::Side& side : box.sides)
      if (side.from < 0) own[n].lowest += (side.count - 1) * side.from, side.from = -side.from;
    for (int pass = 0; pass < 2; ++pass)
      for (Box::Side& side : box.sides)
        if (side.from < ahead.run_bytes + kCacheLine) ahead.run_bytes += (side.count - 1) * side.from, side.count = 1;
    for (const Box::Side& side : box.sides)
      if (side.count > own[n].runs) own[n].runs = side.count, ahead.stride = side.from;
  }

  // A page's first access misses the TLB, so each page is touched several tiles early, assuming a constant
  // stride between tiles. Tiles that are adjacent in memory are skipped, since they are quicker without it.
  // `ahead.next` must be the new tile's start, and `ahead.end` the previous tile's end.
  static GPUSCAN_INLINE void prefetch_pages(const Prefetch& ahead) {
    constexpr int kPageBytes = 4096, kTilesEarly = 7;
    const Word step = Word(ahead.next) + ahead.run_bytes - Word(ahead.end);
    if (step == Word(ahead.run_bytes) || -step == Word(ahead.run_bytes)) return;
    for (Index byte = 0; byte < ahead.run_bytes; byte += kPageBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(Word(ahead.next) + kTilesEarly * step + byte), 0, 2);
  }

 public:
  TileBuffer* const buffers;

  static size_t bytes(const Kernel& kernel) {
    size_t total = Arena::room_for(kernel.operand_count * sizeof(Own)) +
                   Arena::room_for(kernel.operand_count * sizeof(TileBuffer));
    for (int n = 0; n < kernel.operand_count; ++n) total += Arena::room_for(kernel.largest_tile * kernel.operands[n].size);
    return total;
  }

  TileBuffers(const Problem& problem, const Tile& whole, Arena& arena)
      : problem(problem),
        whole(whole),
        own(arena.take<Own>(kernel.operand_count)),
        buffers(arena.take<TileBuffer>(kernel.operand_count)) {
    const bool straddles_axes = problem.positions.rank > 1 && (problem.positions.sizes[0] & (whole.positions - 1));
    for (int n = 0; n < kernel.operand_count; ++n) {
      const OperandKind& kind = kernel.operands[n];
      const Index* stride = problem.strides(n);
      own[n] = {arena.take<char>(kernel.largest_tile * kind.size), false, false, 0, 0, 1};
      buffers[n] = {nullptr, 0, stride[Problem::kRow], stride[Problem::kColumn], stride[problem.positions.first]};
      if (kind.is_per_line || problem.order) continue;
      const Box all = box(n, whole, {0, whole.positions});
      own[n].pitch = all.sides[1].from;
      own[n].serves_whole_tiles = kind.shift == 0 && static_mask < 0 && !straddles_axes && serves_as_buffer(all, whole);
      find_runs(n, all);
    }
  }

  // Of the operands whose role is `wanted`. For an output, it only finds where the buffer is to be.
  template <class Wanted> GPUSCAN_INLINE void load(const Tile& tile, Wanted wanted) {
    const bool is_whole = tile.size() == whole.size() && tile.start + tile.positions <= problem.length;
    for (int n = kernel.operand_count - 1; n >= 0; --n) {  // a static mask is the last, and is needed first
      if (!wanted(kernel.operands[n].role)) continue;
      buffers[n].pitch = own[n].pitch;
      buffers[n].data = is_whole && own[n].serves_whole_tiles ? problem.address(n, tile.first, tile.start) : loaded(n, tile);
    }
  }

  GPUSCAN_INLINE void store(const Tile& tile) const {
    for (int n = 0; n < kernel.operand_count; ++n)
      if (kernel.operands[n].role == Role::outputs && buffers[n].data == own[n].copy && kernel.operands[n].indexing != Indexing::segment)
        if (const Range range = range_of(n, tile); range.begin < range.end)
          problem.is_gathered(n) ? copy_in_order(n, tile, range, true) : copy(box(n, tile, range).turned_round());
  }

  GPUSCAN_INLINE void look_ahead_to(const Tile& read, const Tile& written) {
    for (int n = 0; n < kernel.operand_count; ++n) {
      if (kernel.operands[n].is_per_line || problem.order) continue;
      const Tile& tile = kernel.operands[n].role == Role::outputs ? written : read;
      Prefetch& ahead = buffers[n].ahead;
      ahead.next = problem.address(n, tile.first, tile.start) + own[n].lowest;
      if (own[n].runs == 1) prefetch_pages(ahead);
      ahead.end = ahead.next + ahead.run_bytes, ahead.runs_left = own[n].runs - 1;
    }
  }
};

}  // namespace gpuscan::cpu
