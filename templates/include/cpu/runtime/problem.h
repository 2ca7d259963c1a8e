// A call's sizes and strides. Unlike a GPU kernel's View, it has any number of operands and axes.
#pragma once
#include "../interface.h"

namespace gpuscan::cpu {

// Several axes that count as one, fastest first.
struct Axes {
  int first, rank = 0;  // those of size 1 at the end are left out
  Index size = 1;
  const Index* sizes;

  Axes(const Index* all_sizes, int first, int count) : first(first), sizes(all_sizes + first) {
    for (int axis = 0; axis < count; ++axis) size *= sizes[axis], rank = sizes[axis] != 1 ? axis + 1 : rank;
    rank = size > 0 ? max(rank, 1) : 1;
  }

  GPUSCAN_INLINE Index offset(Index index, const Index* strides) const {
    Index found = 0;
    for (int axis = 0; axis + 1 < rank; index /= sizes[axis++]) found += index % sizes[axis] * strides[first + axis];
    return found + index * strides[first + rank - 1];
  }
};

struct Problem {
  enum { kRow, kColumn };  // the first two axes
  const Kernel& kernel;
  const Index results, segments;
  const Index* const sizes;
  Argument* const operands;
  const Index rows = sizes[kRow], columns = sizes[kColumn];
  const Axes batch{sizes, 2, kernel.batch_rank}, positions{sizes, 2 + kernel.batch_rank, kernel.length_rank};
  const Index length = positions.size;
  // What tiles must cover: a scan may have one result more than it has elements.
  const Index covered = max(kernel.reduces ? length : results, 1);
  const int offsets = operand_in(Role::offsets);
  const unsigned* const order = static_cast<unsigned*>(data_of(Role::order));
  const bool scans = !kernel.reduces || offsets >= 0;
  const bool is_in_place = kernel.column_leaves.positions && overwrites_an_input();  // matters only to column leaves

  // Null if the tile's tree begins with the kernel's own `lift`.
  GPUSCAN_INLINE const Leaves* leaves_of(const Tile& tile) const {
    const Leaves& leaves = tile.columns == 1 ? kernel.line_leaves : kernel.column_leaves;
    if (!leaves.positions || tile.positions < leaves.positions) return nullptr;
    const int run = tile.columns == 1 ? tile.size() : tile.columns;
    // If the columns do not fill their last vector, column leaves take some of them twice. In place,
    // they would then read results as inputs.
    const bool may_repeat_columns = tile.columns >= leaves.width && !is_in_place;
    return may_repeat_columns || (run & (leaves.width - 1)) == 0 ? &leaves : nullptr;
  }

  GPUSCAN_INLINE const Index* strides(int operand) const {
    return sizes + (1 + operand) * (positions.first + kernel.length_rank);
  }

  GPUSCAN_INLINE Index length_of(int operand) const {
    return kernel.operands[operand].role == Role::outputs ? results : length;
  }

  GPUSCAN_INLINE bool is_gathered(int operand) const { return order && !kernel.operands[operand].is_per_line; }

  // `step` counts in the direction of the scan.
  GPUSCAN_INLINE char* address(int operand, LineIndex line, Index step) const {
    const OperandKind& kind = kernel.operands[operand];
    const Index* stride = strides(operand);
    Index position = (kernel.reverses ? length_of(operand) - 1 - step : step) + kind.shift;
    if (is_gathered(operand)) position = Word(position) < Word(length) ? min(Index(order[position]), length - 1) : 0;
    const Index offset = batch.offset(line.batch, stride) + line.row * stride[kRow] + line.column * stride[kColumn] +
                         positions.offset(position, stride);
    return static_cast<char*>(operands[operand].data) + offset * kind.size;
  }

  int operand_in(Role role) const {
    for (int n = 0; n < kernel.operand_count; ++n)
      if (kernel.operands[n].role == role) return n;
    return -1;
  }

  bool overwrites_an_input() const {
    for (int written = 0; written < kernel.operand_count; ++written)
      for (int read = 0; kernel.operands[written].role == Role::outputs && read < written; ++read)
        if (operands[read].data == operands[written].data) return true;
    return false;
  }

  void* data_of(Role role) const { return operand_in(role) < 0 ? nullptr : operands[operand_in(role)].data; }
};

// Hands out whole cache lines of a thread's memory.
struct Arena {
  char* next;

  static size_t room_for(size_t bytes) { return covering(bytes, kCacheLine) * kCacheLine; }

  template <class T> T* take(size_t count) {
    T* const taken = reinterpret_cast<T*>(next);
    next += room_for(count * sizeof(T));
    return taken;
  }
};

}  // namespace gpuscan::cpu
