// Copies a strided box of elements, of whose type it knows only the size.
#pragma once
#include "../interface.h"

namespace gpuscan::cpu {

struct Box {
  struct Side {
    Index count, to, from;  // the last two are strides in bytes
  };
  char *to, *from;
  Index size;
  Side sides[3];

  Box turned_round() const {
    Box box{from, to, size};
    for (int n = 0; n < 3; ++n) box.sides[n] = {sides[n].count, sides[n].from, sides[n].to};
    return box;
  }

  // Leaves out the sides of one element, and joins those that follow on at both ends.
  void simplify() {
    int kept = 0;
    for (const Side side : sides) {
      Side& last = sides[max(kept - 1, 0)];
      if (side.count == 1) continue;
      if (kept && side.to == last.count * last.to && side.from == last.count * last.from) last.count *= side.count;
      else sides[kept++] = side;
    }
    while (kept < 3) sides[kept++] = {1, size, size};
  }

  template <class Copy> GPUSCAN_INLINE void for_runs(Copy copy) const {
    const Side inner = sides[1], outer = sides[2];
    for (Index j = 0; j < outer.count; ++j) {
      char *run_to = to + j * outer.to, *run_from = from + j * outer.from;
      for (Index i = inner.count; i > 0; --i, run_to += inner.to, run_from += inner.from) copy(run_to, run_from);
    }
  }
};

// A run of up to twice kBlock bytes is two blocks, which may overlap.
template <int kBlock> inline void copy_short_runs(const Box& box, Index bytes) {
  if constexpr (kBlock > 1)
    if (bytes < kBlock) return copy_short_runs<kBlock / 2>(box, bytes);
  box.for_runs([last = bytes - kBlock](char* to, const char* from) {
    memcpy(to, from, kBlock);
    memcpy(to + last, from + last, kBlock);
  });
}

// A fixed size needs no call.
GPUSCAN_INLINE void copy_run(char* to, const char* from, Index bytes) { bytes == 4 ? memcpy(to, from, 4) : memcpy(to, from, bytes); }

// kStep is how many elements `from` moves on for each.
template <class T, int kStep> inline void copy_stepping(const Box& box) {
  box.for_runs([count = box.sides[0].count](char* __restrict to, const char* __restrict from) {
    for (Index n = 0; n < count; ++n) reinterpret_cast<T*>(to)[n] = reinterpret_cast<const T*>(from)[kStep * n];
  });
}

template <class T> inline void copy_numbers(const Box& box) {
  const Box::Side side = box.sides[0];
  if (side.to == sizeof(T) && side.from == 0) return copy_stepping<T, 0>(box);
  if (side.to == sizeof(T) && side.from == -side.to) return copy_stepping<T, -1>(box);
  box.for_runs([side](char* to, const char* from) {
    for (Index n = side.count; n > 0; --n, to += side.to, from += side.from) memcpy(to, from, sizeof(T));
  });
}

GPUSCAN_OUTLINED inline void copy(Box box) {
  box.simplify();
  Box::Side& side = box.sides[0];
  if (side.to < 0) {
    box.to += (side.count - 1) * side.to, box.from += (side.count - 1) * side.from;
    side = {side.count, -side.to, -side.from};
  }
  if (side.to == box.size && side.from == box.size) {
    const Index bytes = side.count * box.size;
    if (bytes <= 64) return copy_short_runs<32>(box, bytes);
    return box.for_runs([bytes](char* to, const char* from) { memcpy(to, from, bytes); });
  }
  if (box.size == 1) return copy_numbers<uint8_t>(box);
  if (box.size == 2) return copy_numbers<uint16_t>(box);
  if (box.size == 4) return copy_numbers<uint32_t>(box);
  if (box.size == 8 && (size_t(box.to) | size_t(box.from)) % 8 == 0) return copy_numbers<Word>(box);
  // A wider element is a run of its own.
  const Box::Side outer = box.sides[2];
  for (Index n = 0; n < outer.count; ++n)
    copy({box.to + n * outer.to, box.from + n * outer.from, 1, {{box.size, 1, 1}, side, box.sides[1]}});
}

// `kept` has a byte for each element of the buffer that the box is copied to.
GPUSCAN_OUTLINED inline void copy_kept(Box box, const char* buffer, const char* kept) {
  box.simplify();
  const Index size = box.size, count = box.sides[0].count, step = box.sides[0].to / size, stride = box.sides[0].from;
  box.for_runs([&](char* to, const char* from) {
    const char* is_kept = kept + unsigned(to - buffer) / unsigned(size);
    for (Index n = count; n > 0; --n, is_kept += step, to += step * size, from += stride)
      if (*is_kept) copy_run(to, from, size);
  });
}

}  // namespace gpuscan::cpu
