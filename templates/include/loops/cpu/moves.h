// Copies between a tensor and a tile's buffer, in which the lanes that step together are contiguous.
//
// A buffer is a *block* for every kLanes lines, and a block is indexed [position][component][lane].
#pragma once
#include "../../numbers.h"

namespace gpuscan::cpu {

// The part of an operand that a tile holds.
struct Patch {
  char *memory, *buffer;  // of its first line, at its first position
  Index lines, positions, components;
  Index line_stride, position_stride, block_stride;  // in bytes; the last is the buffer's
};

template <int kBytes, bool kStores> GPUSCAN_INLINE void move_bytes(char* buffer, char* memory) {
  kStores ? memcpy(memory, buffer, kBytes) : memcpy(buffer, memory, kBytes);
}

// Transposes a square whose rows are 16 bytes, by interleaving its halves until it is done.
template <class T> GPUSCAN_INLINE void transpose(char* to, Index to_stride, const char* from, Index from_stride) {
  typedef T Row __attribute__((vector_size(16)));
  constexpr int kCount = 16 / sizeof(T);
  Row rows[kCount], low_order, high_order;
#pragma GCC unroll 16
  for (int n = 0; n < kCount; ++n) {
    memcpy(rows + n, from + n * from_stride, 16);
    low_order[n] = n / 2 + n % 2 * kCount, high_order[n] = low_order[n] + kCount / 2;
  }
#pragma GCC unroll 4
  for (int done = 1; done < kCount; done *= 2) {
    Row next[kCount];
#pragma GCC unroll 16
    for (int n = 0; n < kCount; ++n) {
      const Row a = rows[n / 2], b = rows[n / 2 + kCount / 2], order = n % 2 ? high_order : low_order;
#ifdef __clang__
      for (int k = 0; k < kCount; ++k) next[n][k] = k % 2 ? b[order[k] - kCount] : a[order[k]];
#else
      next[n] = __builtin_shuffle(a, b, order);
#endif
    }
#pragma GCC unroll 16
    for (int n = 0; n < kCount; ++n) rows[n] = next[n];
  }
#pragma GCC unroll 16
  for (int n = 0; n < kCount; ++n) memcpy(to + n * to_stride, rows + n, 16);
}

// T is an unsigned integer of a component's size.
template <class T, int kLanes, bool kStores> GPUSCAN_OUTLINED void move(Patch patch) {
  constexpr int kSize = sizeof(T), kRowBytes = kLanes * kSize, kSquare = 16 / kSize;
  auto in_buffer = [&](Index line, Index row) {
    return patch.buffer + line / kLanes * patch.block_stride + line % kLanes * kSize + row * kRowBytes;
  };
  // Where a line is contiguous, its positions and components are one run of the buffer's rows.
  if (patch.position_stride == patch.components * kSize) patch.components *= patch.positions, patch.positions = 1;

  Index moved_lines = 0;
  if (kLanes > 1 && patch.line_stride == kSize && patch.components == 1) {
    moved_lines = patch.lines / kLanes * kLanes;
    for (Index position = 0; position < patch.positions; ++position) {
      char *buffer = in_buffer(0, position), *memory = patch.memory + position * patch.position_stride;
      for (Index line = 0; line < moved_lines; line += kLanes, buffer += patch.block_stride, memory += kRowBytes)
        move_bytes<kRowBytes, kStores>(buffer, memory);
    }
  }
  for (Index line = moved_lines; line < patch.lines;) {
    const Index lines = kLanes > 1 && line + kSquare <= patch.lines ? kSquare : 1;
    for (Index position = 0; position < patch.positions; ++position) {
      char* buffer = in_buffer(line, position * patch.components);
      char* memory = patch.memory + line * patch.line_stride + position * patch.position_stride;
      Index n = 0;
      for (; lines > 1 && n + kSquare <= patch.components; n += kSquare, buffer += kSquare * kRowBytes, memory += 16) {
        if constexpr (kStores) transpose<T>(memory, patch.line_stride, buffer, kRowBytes);
        else transpose<T>(buffer, kRowBytes, memory, patch.line_stride);
      }
      for (Index lane = 0; lane < lines; ++lane)
        for (Index k = 0; k < patch.components - n; ++k)
          move_bytes<kSize, kStores>(buffer + lane * kSize + k * kRowBytes, memory + lane * patch.line_stride + k * kSize);
    }
    line += lines;
  }
}

template <int kSize> using Unsigned = Either<kSize == 1, uint8_t, Either<kSize == 2, uint16_t, Either<kSize == 4, uint32_t, uint64_t>>>;

}  // namespace gpuscan::cpu
