// A plane is one operand's part of a tile, in the tile's order. Where memory already has that
// order it serves as the plane; any other is copied. So the loops over elements know no strides.
#pragma once
#include "boxes.h"
#include "tile.h"

namespace gpuscan {

template <class Call, class = typename Call::Operands> class Planes;

template <class Call, class... Os> class Planes<Call, List<Os...>> {
  static constexpr int kTile = Limits<Call>::kTile;

  template <class O> static constexpr bool kHasPlane = O::kRole != Role::offsets && O::kReach != Reach::segment;
  template <class O> static constexpr int kSize = sizeof(typename O::Type);
  template <class O> static constexpr int kBytes = kHasPlane<O> * covering(kTile * kSize<O>, kCacheLine) * kCacheLine;
  template <class O> static constexpr int kAt = (0 + ... + (Os::kIndex < O::kIndex ? kBytes<Os> : 0));

  struct Kind {
    int index, size, shift;
    bool is_output, keeps_last;
    void (*copy)(Box);
  };
  template <class O>
  static constexpr Kind kKind{O::kIndex, kSize<O>, O::kShift, O::kRole == Role::outputs, O::kReach == Reach::last,
                              copy_box<kSize<O>, Call::kReverse>};

  const Tensors<Call>& tensors;
  alignas(kCacheLine) char copies[(0 + ... + kBytes<Os>)] = {};

  // The tile's positions that the operand has something for.
  struct Range {
    int begin, end;
  };

  Range range_of(const Kind& kind, const Tile& tile) const {
    const Index length = kind.is_output ? tensors.view.results.value : tensors.view.length;
    const int ahead = Call::kReverse ? -kind.shift : kind.shift, end = tile.positions_of(length - max(ahead, 0));
    if (kind.keeps_last) return {int(min(length - 1 - tile.start, end)), end};
    return {ahead < 0 && tile.start == 0, end};
  }

  // From memory to `plane`. It ends early where the positions run on into another axis.
  GPUSCAN_OUTLINED Box box_of(const Kind& kind, const Tile& tile, Range range, char* plane) const {
    const View<Call>& view = tensors.view;
    const auto& stride = view.strides[kind.index];
    const Index length = kind.is_output ? view.results.value : view.length, step = tile.start + range.begin;
    const Index position = (Call::kReverse ? length - 1 - step : step) + kind.shift, size = kind.size;
    Index offset = view.unfold(tile.first.batch, view.batch_dims, stride.batch) + tile.first.row * stride.row +
                   tile.first.column * stride.column[0];
    Index count = range.end - range.begin, rest = position;
    if (Call::kLengthRank > 1 && !kind.is_output) {
      offset += view.unfold(position, view.length_dims, stride.position);
      count = min(count, view.length_dims[0].value - view.length_dims[0].split(rest));
    } else {
      offset += position * stride.position[0];
    }
    const Index across = tile.columns * size;
    return {plane + range.begin * across,
            static_cast<char*>(tensors.operands[kind.index].data) + offset * size,
            {{tile.columns, size, stride.column[0] * size},
             {count, across, stride.position[0] * (Call::kReverse ? -size : size)},
             {tile.rows, tile.positions * across, stride.row * size}}};
  }

  static bool serves_as_plane(const Box& box, const Tile& tile) {
    bool is_same = box.sides[1].count == tile.positions;
    for (const Box::Side& side : box.sides) is_same &= side.count == 1 || side.to == side.from;
    return is_same;
  }

  GPUSCAN_OUTLINED char* fetched(const Kind& kind, const Tile& tile, char* plane) const {
    for (Range range = range_of(kind, tile); range.begin < range.end;) {
      const Box box = box_of(kind, tile, range, plane);
      if (serves_as_plane(box, tile)) return box.from;
      if (kind.is_output) break;
      kind.copy(box);
      range.begin += box.sides[1].count;
    }
    return plane;
  }

  GPUSCAN_OUTLINED void flush(const Kind& kind, const Tile& tile, char* plane) const {
    const Range range = range_of(kind, tile);
    if (range.begin < range.end) kind.copy(box_of(kind, tile, range, plane).turned_round());
  }

 public:
  char* pointers[sizeof...(Os)] = {};

  explicit Planes(const Tensors<Call>& tensors) : tensors(tensors) {}

  // For an output, this only finds where its plane is to be.
  template <class... Some> void fetch(const Tile& tile, List<Some...>) {
    ((pointers[Some::kIndex] = kHasPlane<Some> ? fetched(kKind<Some>, tile, copies + kAt<Some>) : nullptr), ...);
  }

  template <class... Some> void flush(const Tile& tile, List<Some...>) {
    ((pointers[Some::kIndex] == copies + kAt<Some> ? flush(kKind<Some>, tile, copies + kAt<Some>) : void()), ...);
  }

  template <class Visit, class... Some> void for_boxes(const Tile& tile, List<Some...>, Visit& visit) {
    ((Some::kStaged ? visit(box_of(kKind<Some>, tile, range_of(kKind<Some>, tile), copies), kSize<Some>) : void()), ...);
  }
};

}  // namespace gpuscan
