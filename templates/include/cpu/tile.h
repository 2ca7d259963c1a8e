// A tile is the box of rows x positions x columns that a thread holds in its first-level cache.
// Its elements are numbered by row, then position, then column.
#pragma once
#include "../elements.h"

#ifndef TB
#define TB 8192
#define TT 2048
#endif
namespace gpuscan {

constexpr Index covering(Index whole, Index part) { return (whole + part - 1) / part; }
constexpr int bits_of(Index n) { return n > 0 ? 64 - __builtin_clzll(n) : 0; }
constexpr Index power_of_two_below(Index n) { return Index(1) << bits_of(n / 2); }
constexpr Index power_of_two_above(Index n) { return Index(1) << bits_of(n - 1); }

template <class... Os> constexpr int element_bytes(List<Os...>) {
  return (0 + ... + (Os::kStaged ? sizeof(typename Os::Type) : 0));
}

template <class Call> struct Limits {
  static constexpr int kElementBytes = element_bytes(typename Call::Operands{});
  static constexpr int kWidest = max(int(sizeof(StateOf<Call>)), kElementBytes / 4);
  static constexpr int kTile = min(max(power_of_two_below(TB / kWidest), 8), TT);
  // Loops over states take so many at a time, and may run on past their end. A user's own C++
  // might trap on what it finds there.
  static constexpr int kLanes = Call::kHasCxx ? 1 : min(max(kTile / 16, 1), Call::kVectorBytes > 32 ? 16 : 8);
  static constexpr int kStack = max(18 * kTile, 140 * kLanes);  // states; even 2^63 positions fit
};

// A reduction by offsets reads its results off a scan.
template <class Call> constexpr bool kScans = !Call::kReduce || Call::kOffsets;

struct Tile {
  LineIndex first;
  Index start;        // its first position, in the direction of the scan
  int rows, columns;  // all of them lie inside the tensor
  int positions;      // a power of two, so that it is a node of the tree

  int lines() const { return rows * columns; }
  int size() const { return rows * positions * columns; }
  int positions_of(Index length) const { return min(length - start, positions); }
};

// From an element's number to its place in the tile, in a form that vectorises.
struct Numbering {
  unsigned reciprocal, columns, position_bits;

  explicit Numbering(const Tile& tile)
      : reciprocal(((1u << 21) - 1) / tile.columns + 1), columns(tile.columns), position_bits(bits_of(tile.positions - 1)) {}

  GPUSCAN_INLINE unsigned row_and_position(unsigned n) const { return n * reciprocal >> 21; }
  GPUSCAN_INLINE int row(unsigned n) const { return row_and_position(n) >> position_bits; }
  GPUSCAN_INLINE int position(unsigned n) const { return row_and_position(n) & ((1u << position_bits) - 1); }
  GPUSCAN_INLINE int column(unsigned n) const { return n - row_and_position(n) * columns; }
};

// How a call is cut into tiles. A bundle is the lines that share their tiles.
template <class Call> struct Tiling {
  static constexpr int kTile = Limits<Call>::kTile, kLanes = Limits<Call>::kLanes;
  // So many columns are enough for a tile, which then need not be copied.
  static constexpr int kWide = max(kTile / 8, 1), kFewestIfTransposed = min(32, kTile / 2);
  const View<Call>& view;
  Index length;  // to be covered: a scan may have one result more than it has elements
  int rows, positions, columns;
  Index row_tiles, steps, column_tiles, bundles;

  static Index length_of(const View<Call>& view) { return max(Call::kReduce ? view.length : view.results.value, 1); }

  Tiling(const View<Call>& view, int threads) : view(view), length(length_of(view)) {
    const int whole_line = min(power_of_two_above(length), kTile);
    const int fewest = lies_along(typename Call::Operands{}) ? min(kFewestIfTransposed, whole_line) : 1;
    // The stack has two states for each line at each level.
    Index most = min(kTile / fewest, Limits<Call>::kStack / (2 * bits_of(length) + 8) / kLanes * kLanes);
    if (view.batches * view.rows.value < threads) most = min(most, max(covering(view.columns.value, threads), kWide));
    column_tiles = covering(view.columns.value, most);
    columns = min(covering(covering(view.columns.value, column_tiles), kLanes) * kLanes, min(most, view.columns.value));
    column_tiles = covering(view.columns.value, columns);
    positions = fewest == 1 && column_tiles > 1 && columns > kWide ? 1 : min(whole_line, power_of_two_below(kTile / columns));
    rows = positions >= length ? min(view.rows.value, kTile / (positions * columns)) : 1;
    row_tiles = view.rows.value > rows ? covering(view.rows.value, rows) : 1;
    steps = covering(length, positions);
    bundles = view.batches * row_tiles * column_tiles;
  }

  Tile whole() const { return {{}, 0, rows, columns, positions}; }

  Tile tile(Index bundle, Index step) const {
    const Index column = bundle % column_tiles, rest = bundle / column_tiles;
    return at({rest / row_tiles, rest % row_tiles * rows, column * columns}, step * positions);
  }

  bool ends_its_lines(const Tile& tile) const { return tile.start + positions >= length; }

  Tile after(const Tile& tile) const {
    LineIndex first = tile.first;
    if (!ends_its_lines(tile)) return at(first, tile.start + positions);
    if ((first.column += columns) >= view.columns.value) first.column = 0, first.row += rows;
    if (first.row >= view.rows.value) first.row = 0, ++first.batch;
    return at(first, 0);
  }

 private:
  Tile at(LineIndex first, Index start) const {
    return {first, start, int(min(view.rows.value - first.row, rows)), int(min(view.columns.value - first.column, columns)),
            int(power_of_two_above(min(length - start, positions)))};
  }

  template <class... Os> bool lies_along(List<Os...>) const {
    return (... || (view.strides[Os::kIndex].position[0] == 1 && view.strides[Os::kIndex].column[0] > 1));
  }
};

}  // namespace gpuscan
