// The nodes of the tree within a tile, kept so that any range of a line can be totalled from them.
#pragma once
#include "chunk.cuh"

namespace gpuscan {

// Random access to one position of a tile's line, wherever each operand is.
template <class Spec> struct SharedAccessor {
  const Tile<Spec>& tile;
  Coord coord;

  template <class O> GPUSCAN_INLINE typename O::Type read() const {
    if constexpr (O::kStaged) return *GlobalTile<Spec, O>(tile, tile.view().length).in_shared_tile(coord);
    else return tile.global_at(coord.row, coord.column, tile.start() + coord.position).template read<O>();
  }

  template <class O> GPUSCAN_INLINE typename O::Type look_up(int entry) const {
    return tile.global_at(coord.row, coord.column).template look_up<O>(entry);
  }
};

// In shared memory, after the shared tiles. Nodes below a leaf are worked out again when they are needed.
template <class Spec> struct KeptNodes {
  using Shape = typename Spec::Shape;
  static constexpr int kLeaf = min(Shape::kChunk * (Shape::kChunksPerLine == 1 ? 2 : 1), 8);
  static constexpr int kSlots = Shape::kChunk / kLeaf * 2, kChunks = Shape::kLines * Shape::kChunksPerLine;
  static constexpr int kBytes = kSlots * kChunks * sizeof(typename Spec::Operator::Value);

  static GPUSCAN_INLINE auto& at(unsigned slot, unsigned chunk) {
    auto* nodes = reinterpret_cast<typename Spec::Operator::Value*>(gpuscan_shared + kTreeAt<Spec>);
    return nodes[slot * kChunks + chunk];
  }
};

// Those of one line, numbered in the order of their middles; each of its chunks has so many slots.
template <class Spec> struct Nodes {
  using Shape = typename Spec::Shape;
  using Operator = typename Spec::Operator;
  using Value = typename Operator::Value;
  static constexpr int kLeaf = KeptNodes<Spec>::kLeaf, kSlots = max(KeptNodes<Spec>::kSlots, 1);

  const Tile<Spec>& tile;
  const int row, column;

  GPUSCAN_INLINE Value& numbered(unsigned n) const {
    return KeptNodes<Spec>::at(n % kSlots, (row * Shape::kChunksPerLine + n / kSlots) * Shape::kColumns + column);
  }

  GPUSCAN_INLINE Value& kept(unsigned first, unsigned count) const { return numbered((2 * first + count) / kLeaf - 1); }
  GPUSCAN_INLINE Value& spare() const { return numbered(2 * Shape::kPositions / kLeaf - 1); }

  // Keeps the nodes above one of `count` positions, whose siblings are kStride lanes apart.
  template <int kLanes, int kStride>
  GPUSCAN_INLINE void keep_above(Value total, unsigned first, unsigned count, bool is_real) const {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      total = Operator::combine(total, from_lane(total, (threadIdx.x ^ distance * kStride) % 32));
      count *= 2;
      if (is_real && first % count == 0) kept(first, count) = total;
    }
  }

  template <int kCount> GPUSCAN_INLINE Value below_a_leaf(int first, int segment) const {
    if constexpr (kCount == 1)
      return Elements<Spec>::masked(SharedAccessor<Spec>{tile, {row, first, column}},
                                    Position::in_segment(segment, tile.view().in_memory(tile.start() + first)));
    else
      return Operator::combine(below_a_leaf<kCount / 2>(first, segment), below_a_leaf<kCount / 2>(first + kCount / 2, segment));
  }
};

// In tree order a segment's total joins, from left to right, the largest nodes that fit in it:
// they grow while its start is less aligned than they are, and then shrink towards its end.
template <class Spec> struct RangeTotal {
  using Value = typename Nodes<Spec>::Value;
  static constexpr int kLeaf = Nodes<Spec>::kLeaf;
  const Nodes<Spec>& nodes;
  const int segment;
  int begin, end;      // of what is left to take
  bool is_first_node;  // the total has no node in it yet
  Value total;

  GPUSCAN_INLINE Value totalled() {
    grow<1>();
    while (kLeaf <= Spec::Shape::kPositions && end - begin >= kLeaf) {
      const int fitting = 1 << (31 - __clz(end - begin)), bits = begin | fitting, count = bits & -bits;
      take(nodes.kept(begin, count), count);
    }
    shrink<kLeaf / 2>();
    return total;
  }

 private:
  GPUSCAN_INLINE void take(Value node, int count) {
    total = is_first_node ? node : Spec::Operator::combine(total, node);
    is_first_node = false;
    begin += count;
  }

  template <int kCount> GPUSCAN_INLINE void take_below_a_leaf() {
    // Saying that the node is aligned turns its elements' addresses into constants.
    if (end - begin >= kCount) take(nodes.template below_a_leaf<kCount>(begin & -kCount, segment), kCount);
  }

  template <int kCount> GPUSCAN_INLINE void grow() {
    if constexpr (kCount < kLeaf && kCount < Spec::Shape::kPositions) {
      if ((begin & (2 * kCount - 1)) == kCount) take_below_a_leaf<kCount>();
      grow<2 * kCount>();
    }
  }

  template <int kCount> GPUSCAN_INLINE void shrink() {
    if constexpr (kCount > 0) {
      take_below_a_leaf<kCount>();
      shrink<kCount / 2>();
    }
  }
};

}  // namespace gpuscan
