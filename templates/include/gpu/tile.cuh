// A tile is the box of rows x positions x columns that one block works on.
#pragma once
#include "../view.h"
#include "bad_offsets.cuh"

namespace gpuscan {

// Sizes are powers of two. Positions count from the start of the line, so a tile is a node of the
// tree. docs/architecture.md has a diagram.
template <int kRows_, int kPositions_, int kColumns_,
          int kPacked_,  // if the tile is one run of memory, how many columns there really are; else 0
          int kWarps,    // in the block
          int kTeam_>    // lanes that serve one line of the tile
struct TileShape {
  static constexpr int kRows = kRows_, kPositions = kPositions_, kColumns = kColumns_;
  static constexpr int kPacked = kPacked_, kThreads = kWarps * 32, kLines = kRows * kColumns;
  // A thread takes a chunk of consecutive positions. Chunks are numbered by row, then position,
  // then column; if a chunk is a whole line, a thread may take several.
  static constexpr int kChunk = min(kPositions, kLines * kPositions / kThreads);
  static constexpr int kChunksPerLine = kPositions / kChunk;
  // A line's chunks in one warp form a group. A team of lanes joins the groups, and the tiles.
  static constexpr int kGroup = min(max(32 / kColumns, 1), kChunksPerLine);
  static constexpr int kGroupsPerLine = kChunksPerLine / kGroup;
  static constexpr int kTeam = kTeam_;
};

// For numbers below 2^31, a division is one multiplication and a shift.
struct TileDivisor {
  unsigned value, multiplier;
  Word shift;

  GPUSCAN_INLINE unsigned split(unsigned& n) const {
    const unsigned whole = n;
    n = Word(n) * multiplier >> unsigned(shift);
    return whole - n * value;
  }
};

// The launch's grid and scratch layout; `grid_of` in grid.cuh computes it.
struct Grid {
  Index tiles, blocks, multiprocessors;
  Index prefetch_distance;  // in tiles
  bool evicts_first;
  TileDivisor column_tiles, steps, row_tiles;  // steps: tiles along a line
  Index slots_at, marks_at, numbers_at, summaries_at, scratch_bytes;  // in bytes from the start of the scratch
};

// What every kernel of a call receives.
template <class Spec> struct Arguments : Grid {
  char* scratch;
  Word tag;
  Tensors<Spec> tensors;

  template <class T> GPUSCAN_INLINE T* in_scratch(Index at) const {
    return reinterpret_cast<T*>(scratch + at);
  }
  GPUSCAN_INLINE unsigned* claimed_tiles() const { return in_scratch<unsigned>(0); }
  GPUSCAN_INLINE Signal bad_offsets() const { return {in_scratch<Word>(8), tag}; }
  GPUSCAN_INLINE Signal empties_left() const { return {in_scratch<Word>(16), tag}; }
};

enum class Pass {
  whole,    // everything; but where a transform's lines span tiles, only their totals
  totals,   // publish the tile's total and stop
  local,    // publish it, and scan the tile as if it were the whole line
  cluster,  // all of a transform, for lines whose tiles run together
  finish,   // the rest of a transform, after `whole`
};

// Coordinates within a tile. The position is in memory order, and so mirrored when the scan is reversed.
struct Coord {
  int row, position, column;
};

template <class Spec> struct Tile {
  using Shape = typename Spec::Shape;
  const Arguments<Spec>& args;
  unsigned number, step;
  LineIndex first;
  int rows, columns;  // those that lie inside the tensor

  // Columns run fastest, so that blocks which run together touch memory that lies together.
  GPUSCAN_INLINE Tile(const Arguments<Spec>& args, unsigned number) : args(args), number(number) {
    first.column = Shape::kColumns > 1 ? Index(args.column_tiles.split(number)) * Shape::kColumns : 0;
    step = Spec::kLevels > 0 ? args.steps.split(number) : 0;
    first.row = Index(Spec::kBatched ? args.row_tiles.split(number) : number) * Shape::kRows;
    first.batch = Spec::kBatched ? number : 0;
    rows = Shape::kRows > 1 ? min(view().rows.value - first.row, Shape::kRows) : 1;
    columns = Shape::kColumns > 1 ? min(view().columns.value - first.column, Shape::kColumns) : 1;
  }

  GPUSCAN_INLINE const View<Spec>& view() const { return args.tensors.view; }
  GPUSCAN_INLINE Index start() const { return Index(step) * Shape::kPositions; }
  GPUSCAN_INLINE bool is_last() const { return Spec::kLevels == 0 || step + 1 == args.steps.value; }
  GPUSCAN_INLINE bool holds(int row, int column) const { return row < rows && column < columns; }

  GPUSCAN_INLINE int positions_of(Index length) const {
    return min(length - start(), Shape::kPositions);
  }

  // Where in its line the tile begins, in memory order.
  GPUSCAN_INLINE Index origin(Index length) const {
    return Spec::kReverse ? length - start() - Shape::kPositions : start();
  }

  GPUSCAN_INLINE LineIndex line(int row, int column) const {
    return {first.batch, first.row + row, first.column + column};
  }

  // Lines beyond the tensor's edge are mapped to the tile's first, so reading is always safe.
  GPUSCAN_INLINE GlobalAccessor<Spec> global_at(int row, int column, Index position = 0) const {
    return {args.tensors, holds(row, column) ? line(row, column) : first, position};
  }
};

}  // namespace gpuscan
