// A plane is one operand's part of a tile, in the tile's order. Where memory already has that
// order it serves as the plane; any other is copied. So the loops over elements know no strides.
#pragma once
#include "boxes.h"
#include "tile.h"

namespace gpuscan {

template <class Call, class = typename Call::Operands> class Planes;

template <class Call, class... Os> class Planes<Call, List<Os...>> {
  template <class O> static constexpr bool kHasPlane = O::kRole != Role::offsets && O::kReach != Reach::segment;
  template <class O> static constexpr int kSize = sizeof(typename O::Type);
  template <class O>
  static constexpr int kBytes = kHasPlane<O> * covering(Limits<Call>::kTile * kSize<O>, kCacheLine) * kCacheLine;
  template <class O> static constexpr int kAt = (0 + ... + (Os::kIndex < O::kIndex ? kBytes<Os> : 0));

  // What is known of an operand, as a value, so that the slower paths are compiled only once.
  struct Kind {
    int index, size, at, shift;
    bool is_output, keeps_last;
    void (*copy)(Box);
  };
  template <class O>
  static constexpr Kind kKind{O::kIndex, kSize<O>, kAt<O>, O::kShift, O::kRole == Role::outputs,
                              O::kReach == Reach::last, copy_box<kSize<O>, Call::kReverse>};

  const Tensors<Call>& tensors;
  const Tile whole;
  bool serves_whole_tiles[sizeof...(Os)];
  alignas(kCacheLine) char copies[(0 + ... + kBytes<Os>)];
  bool is_cleared[sizeof...(Os)] = {};

  // Of a tile's positions.
  struct Range {
    int begin, end;
  };

  GPUSCAN_INLINE Index length_of(const Kind& kind) const {
    return kind.is_output ? tensors.view.results.value : tensors.view.length;
  }

  // Those that the operand has something for.
  Range range_of(const Kind& kind, const Tile& tile) const {
    const int ahead = Call::kReverse ? -kind.shift : kind.shift, end = tile.positions_of(length_of(kind) - max(ahead, 0));
    if (kind.keeps_last) return {int(min(length_of(kind) - 1 - tile.start, end)), end};
    return {ahead < 0 && tile.start == 0, end};
  }

  GPUSCAN_INLINE char* address(const Kind& kind, LineIndex line, Index step) const {
    const View<Call>& view = tensors.view;
    const auto& stride = view.strides[kind.index];
    const Index position = (Call::kReverse ? length_of(kind) - 1 - step : step) + kind.shift;
    const Index offset = view.unfold(line.batch, view.batch_dims, stride.batch) + line.row * stride.row +
                         line.column * stride.column[0] + view.unfold(position, view.length_dims, stride.position);
    return static_cast<char*>(tensors.operands[kind.index].data) + offset * kind.size;
  }

  // From memory to the operand's copy. It ends early where the positions run on into another axis.
  GPUSCAN_OUTLINED Box box(const Kind& kind, const Tile& tile, Range range) const {
    const auto& stride = tensors.view.strides[kind.index];
    const Index size = kind.size, across = tile.columns * size;
    Index step = tile.start + range.begin, count = range.end - range.begin;
    char* const first = address(kind, tile.first, step);
    if (const Divisor& axis = tensors.view.length_dims[0]; Call::kLengthRank > 1 && !kind.is_output)
      count = min(count, axis.value - axis.split(step));
    return {const_cast<char*>(copies) + kind.at + range.begin * across, first,
            {{tile.columns, size, stride.column[0] * size},
             {count, across, stride.position[0] * (Call::kReverse ? -size : size)},
             {tile.rows, tile.positions * across, stride.row * size}}};
  }

  static bool serves_as_plane(const Box& box, const Tile& tile) {
    bool is_same = box.sides[1].count == tile.positions;
    for (const Box::Side& side : box.sides) is_same &= side.count == 1 || side.to == side.from;
    return is_same;
  }

  GPUSCAN_OUTLINED char* fetched(const Kind& kind, const Tile& tile) {
    for (Range range = range_of(kind, tile); range.begin < range.end;) {
      const Box part = box(kind, tile, range);
      if (serves_as_plane(part, tile)) return part.from;
      if (kind.is_output) break;
      clear_once(kind);
      kind.copy(part);
      range.begin += part.sides[1].count;
    }
    clear_once(kind);
    return copies + kind.at;
  }

  // Past the end of a line a plane may hold any element, but not stray bytes: denormals are slow.
  void clear_once(const Kind& kind) {
    if (!kind.is_output && !is_cleared[kind.index]) memset(copies + kind.at, 0, whole.size() * kind.size);
    is_cleared[kind.index] = true;
  }

  GPUSCAN_OUTLINED void flush(const Kind& kind, const Tile& tile) const {
    const Range range = range_of(kind, tile);
    if (range.begin < range.end) kind.copy(box(kind, tile, range).turned_round());
  }

  template <class O> GPUSCAN_INLINE char* fetched(const Tile& tile) {
    const bool is_whole = tile.size() == whole.size() && tile.start + tile.positions <= length_of(kKind<O>);
    if (O::kStaged && O::kShift == 0 && is_whole && serves_whole_tiles[O::kIndex]) return address<O>(tile);
    return kHasPlane<O> ? fetched(kKind<O>, tile) : nullptr;
  }

 public:
  char* pointers[sizeof...(Os)] = {};

  Planes(const Tensors<Call>& tensors, const Tile& whole) : tensors(tensors), whole(whole) {
    const Index axis = tensors.view.length_dims[0].value;
    const bool straddles_axes = axis < tensors.view.length && (axis & (whole.positions - 1));
    ((serves_whole_tiles[Os::kIndex] = Os::kStaged && !straddles_axes && serves_as_plane(box<Os>(whole), whole)), ...);
  }

  template <class O> GPUSCAN_INLINE char* address(const Tile& tile) const { return address(kKind<O>, tile.first, tile.start); }
  template <class O> Box box(const Tile& tile) const { return box(kKind<O>, tile, {0, tile.positions}); }

  // For an output, this only finds where its plane is to be.
  template <class... Some> GPUSCAN_INLINE void fetch(const Tile& tile, List<Some...>) {
    ((pointers[Some::kIndex] = fetched<Some>(tile)), ...);
  }

  template <class... Some> GPUSCAN_INLINE void flush(const Tile& tile, List<Some...>) const {
    ((pointers[Some::kIndex] == copies + kAt<Some> ? flush(kKind<Some>, tile) : void()), ...);
  }
};

}  // namespace gpuscan
