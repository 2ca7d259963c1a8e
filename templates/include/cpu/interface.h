// What a CPU kernel and the runtime know of each other. A kernel is only the loops that hold its
// operator. The runtime, which is built once, cuts a call into tiles, moves them and runs threads.
#pragma once
#include "../view.h"

namespace gpuscan::cpu {

constexpr int kCacheLine = 64;
constexpr int kMaxElements = 4096;  // in a tile; column leaves may make it kColumnLeafPositions times as large
constexpr int kMaxColumns = 1024;   // in a tile without column leaves
constexpr int kColumnLeafPositions = 4;
constexpr int kSpareLanes = 14;  // what a tile's tree needs beside its nodes, for its levels to run on

constexpr int bits_of(Index n) { return n > 0 ? 64 - __builtin_clzll(n) : 0; }
constexpr Index power_of_two_above(Index n) { return Index(1) << bits_of(n - 1); }

// The box of rows x positions x columns that a thread holds in its first-level cache. Its elements
// are numbered by row, then position, then column.
struct Tile {
  LineIndex first;
  Index start;        // its first position, in the direction of the scan
  int rows, columns;  // all of them lie inside the tensor
  int positions;      // a power of two, so that it is a node of the tree

  GPUSCAN_INLINE int lines() const { return rows * columns; }
  GPUSCAN_INLINE int size() const { return rows * positions * columns; }
  GPUSCAN_INLINE int positions_of(Index length) const { return min(length - start, positions); }
};

// What is still to be prefetched of an operand's next tile: runs of memory an even distance apart.
struct Prefetch {
  const char *next, *end;  // in the current run
  Index run_bytes, stride, runs_left;
};

// One operand's part of a tile, in the tile's order.
struct TileBuffer {
  char* data;
  Index pitch;                  // bytes from one position to the next; only column leaves allow a gap
  Index row, column, position;  // strides, only for an operand that is looked up by segment
  Prefetch ahead;
};

// All that a kernel's loops work on. Each thread has its own.
struct Frame {
  Index length, segments;
  TileBuffer* buffers;
  void* states;  // an array for each field; a state is named by its place in them
  // With offsets: for each element, whether a segment begins there, and at the next position.
  const uint8_t *opens, *closes;
  const int* segment_numbers;  // for each position of the tile
  Index covered;               // how many positions lie in segments
  const unsigned* order;       // with groups, where in memory each position is
};

struct OperandKind {
  int size, shift;
  Role role;
  Indexing indexing;
  bool is_per_line;
};

// Among the states. A sweep goes back and forth between the first two. The third has the nodes that
// a scan needs on its way down: those of one tile, or of several while it waits for other threads.
struct Areas {
  int first, second, kept, stack, end;

  constexpr int other(int area) const { return area == first ? second : first; }
};

// Where a run of nodes has its exclusive and its inclusive prefixes, as indices into the states.
struct Prefixes {
  Index exclusive, inclusive;
};

// The bottom of a tile's tree, fused with the lift and the finish. These functions take the place of
// the kernel's own, and the sweeps then see only the leaves.
struct Leaves {
  int positions;  // that a leaf covers; 0 if the kernel has none
  int width;      // how many consecutive elements the functions take at a time
  void (*lift)(Frame&, const Tile&, int left_totals);
  void (*lift_padded)(Frame&, const Tile&, int left_totals);  // for a tile that runs past the end of its lines
  void (*finish)(Frame&, const Tile&, int left_totals, Prefixes);
};

struct Kernel {
  int operand_count, field_count, batch_rank, length_rank;
  const OperandKind* operands;
  const int* field_sizes;
  bool reduces, reverses, is_exclusive, is_segmented, is_elementwise, numbers_segments;
  int tile_size, largest_tile;  // in elements; only tiles with column leaves exceed `tile_size`
  int lanes;  // loops over states take so many at a time, and so may run on past their end
  Areas areas;

  void (*fill_with_identity)(Frame&, Index to, int count);
  void (*copy)(Frame&, Index to, Index from, int count);
  void (*start)(Frame&, const Tile&, Index to);     // from the initial values; null without them
  void (*lift)(Frame&, const Tile&);                // to the first area
  int (*sweep_up)(Frame&, const Tile&, int left_totals);  // returns where the lines' totals are
  void (*combine)(Frame&, int to, int left, int right, int count);
  // From the prefixes in front of the lines. Returns where those in front of the elements are.
  int (*sweep_down)(Frame&, const Tile&, int left_totals, int prefixes);
  void (*finish)(Frame&, const Tile&, Index results);

  Leaves line_leaves, column_leaves;  // for tiles of one column, and of several
};

// `Geometry::runtime` points to one. gpuscan/backends/cpu/runtime.py fills it in.
struct Runtime {
  // The sizes are followed by the strides, as in Geometry. It fails only for lack of memory.
  bool (*run)(const Runtime&, const Kernel&, Index results, Index segments, const Index* sizes, Argument* operands);
  // torch's own threads, or null.
  void (*run_on_threads)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_count)();
  Index is_forked;
};

}  // namespace gpuscan::cpu
