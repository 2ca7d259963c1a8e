// How a call is cut into tiles. A bundle is the lines that share their tiles.
#pragma once
#include "problem.h"

namespace gpuscan::cpu {

class Tiling {
  static constexpr int kTransposedPositions = 32, kTransposedElements = 2048;
  static constexpr int kMinLengthForLeaves = 16;  // in shorter lines, too much would be left over for a partial tile
  const Problem& problem;
  const int max_padded_elements = problem.scans ? 1024 : 512;  // up to this, padding costs less than further tiles
  Index row_tiles, column_tiles;

  // Some operand's memory runs along the lines, though they are columns.
  bool is_transposed() const {
    for (int n = 0; n < problem.kernel.operand_count; ++n)
      if (problem.strides(n)[problem.positions.first] == 1 && problem.strides(n)[Problem::kColumn] > 1) return true;
    return false;
  }

  void cut_columns(int threads) {
    const Kernel& kernel = problem.kernel;
    const int fewest = is_transposed() ? min(min(kTransposedPositions, kernel.tile_size / 2), whole.positions) : 1;
    const bool has_leaves = kernel.column_leaves.positions && fewest == 1 && problem.length >= kMinLengthForLeaves && !problem.order;
    const int wide = kernel.tile_size / 8;  // so many columns are enough for a tile
    // The stack has two states for each line at each level.
    const int stacked = (kernel.areas.end - kernel.areas.stack) / (2 * bits_of(problem.covered) + 8);
    Index most = has_leaves ? kernel.tile_size : min(min(kernel.tile_size, kTransposedElements) / fewest, kMaxColumns);
    most = min(most, stacked / kernel.lanes * kernel.lanes);
    if (problem.batch.size * problem.rows < threads) most = min(most, max(covering(problem.columns, threads), wide));
    const Index even =
        covering(covering(problem.columns, covering(problem.columns, most)), kernel.lanes) * kernel.lanes;
    whole.columns = min(even, min(most, problem.columns));
    column_tiles = covering(problem.columns, whole.columns);
    whole.positions = min(whole.positions, power_of_two_below(kernel.tile_size / whole.columns));
    // Leaves make the tile longer, and not narrower, since memory delivers short runs slowly.
    if (has_leaves) whole.positions = max(whole.positions, kernel.column_leaves.positions);
    // With one position it is a single run of memory, and need not be copied.
    else if (fewest == 1 && column_tiles > 1 && whole.columns > wide) whole.positions = 1;
  }

  // A tile that runs past the end of its lines must be copied and padded. So while many positions are
  // left, a tile takes the largest power of two that fits in them.
  GPUSCAN_INLINE int positions_for(Index left) const {
    if (left >= whole.positions) return whole.positions;
    return cuts_remainders && left * whole.columns > max_padded_elements ? power_of_two_below(left) : power_of_two_above(left);
  }

  GPUSCAN_INLINE Tile at(LineIndex first, Index start) const {
    return {first, start, int(min(problem.rows - first.row, whole.rows)),
            int(min(problem.columns - first.column, whole.columns)), positions_for(problem.covered - start)};
  }

 public:
  Tile whole{{}, 0, 1, 1, 1};  // the first tile; only those at the edges are smaller
  Index steps, bundles;          // `steps` counts the tiles of a line as if its remainder were one
  bool cuts_remainders = true;  // partitions turn it off, since they keep room for a fixed number of tiles

  Tiling(const Problem& problem, int threads) : problem(problem), row_tiles(problem.rows), column_tiles(1) {
    whole.positions = min(power_of_two_above(problem.covered), problem.kernel.tile_size);
    if (problem.columns > 1) cut_columns(threads);
    whole.positions = positions_for(problem.covered);
    steps = (problem.covered - 1 >> bits_of(whole.positions - 1)) + 1;
    if (steps == 1 && problem.rows > 1) {
      whole.rows = min(problem.rows, max(problem.kernel.tile_size / whole.size(), 1));
      row_tiles = covering(problem.rows, whole.rows);
    }
    bundles = problem.batch.size * row_tiles * column_tiles;
  }

  Tile tile(Index bundle, Index step) const {
    const Index column = bundle % column_tiles, rest = bundle / column_tiles;
    return at({rest / row_tiles, rest % row_tiles * whole.rows, column * whole.columns}, step * whole.positions);
  }

  GPUSCAN_INLINE Tile after(const Tile& tile) const {
    LineIndex first = tile.first;
    if (tile.start + tile.positions < problem.covered) return at(first, tile.start + tile.positions);
    if ((first.column += whole.columns) >= problem.columns) first.column = 0, first.row += whole.rows;
    if (first.row >= problem.rows) first.row = 0, ++first.batch;
    return at(first, 0);
  }
};

}  // namespace gpuscan::cpu
