// Copies a strided box of elements. It knows nothing of their type but its size.
#pragma once
#include "hardware.h"

namespace gpuscan {

struct Box {
  struct Side {
    Index count, to, from;  // the last two are strides in bytes
  };
  char *to, *from;
  Side sides[3];

  Box turned_round() const {
    Box box{from, to};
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
    while (kept < 3) sides[kept++] = {1, 0, 0};
  }

  template <class Copy> GPUSCAN_INLINE void for_runs(Copy copy) const {
    const Side inner = sides[1], outer = sides[2];
    for (Index j = 0; j < outer.count; ++j) {
      char *run_to = to + j * outer.to, *run_from = from + j * outer.from;
      for (Index i = inner.count; i > 0; --i, run_to += inner.to, run_from += inner.from) copy(run_to, run_from);
    }
  }
};

// For runs of at least kPiece bytes. The last piece overlaps the one before it.
template <int kPiece> inline void copy_bytes(const Box& box, Index bytes) {
  if constexpr (kPiece > 1)
    if (bytes < kPiece) return copy_bytes<kPiece / 2>(box, bytes);
  const Index last = bytes - kPiece;
  box.for_runs([last](char* to, const char* from) GPUSCAN_INLINE_LAMBDA {
    memcpy(to, from, kPiece);
    for (Index at = kPiece; kPiece == 32 && at < last; at += kPiece) memcpy(to + at, from + at, kPiece);
    memcpy(to + last, from + last, kPiece);
  });
}

// kSize is that of an element, and kStep how many `from` moves on for each; 1 stands for any strides.
template <int kSize, int kStep> inline void copy_elements(const Box& box) {
  using Number = Either<kSize == 1, uint8_t, Either<kSize == 2, uint16_t, Either<kSize == 4, uint32_t, Word>>>;
  using Element = Either<sizeof(Number) == kSize, Number, Pack<char, kSize>>;
  const Box::Side side = box.sides[0];
  box.for_runs([side](char* to, const char* from) GPUSCAN_INLINE_LAMBDA {
    if constexpr (kStep == 1) {
      for (Index n = side.count; n > 0; --n, to += side.to, from += side.from) memcpy(to, from, kSize);
    } else {
      GPUSCAN_VECTORISED
      for (Index n = 0; n < side.count; ++n) reinterpret_cast<Element*>(to)[n] = reinterpret_cast<const Element*>(from)[kStep * n];
    }
  });
}

template <int kSize, bool kReverses> GPUSCAN_OUTLINED void copy_box(Box box) {
  box.simplify();
  Box::Side& side = box.sides[0];
  if (side.to < 0) {
    box.to += (side.count - 1) * side.to, box.from += (side.count - 1) * side.from;
    side = {side.count, -side.to, -side.from};
  }
  if (side.to == kSize && side.from == kSize) return copy_bytes<32>(box, side.count * kSize);
  if (side.to == kSize && side.from == 0) return copy_elements<kSize, 0>(box);
  if constexpr (kReverses)
    if (side.to == kSize && side.from == -kSize) return copy_elements<kSize, -1>(box);
  copy_elements<kSize, 1>(box);
}

}  // namespace gpuscan
