// In a transform by offsets, the thread that totals a segment leaves its summary in scratch memory, and
// the threads that hold the segment's elements look it up. A tile's summaries could outgrow shared memory.
#pragma once
#include "../elements.h"
#include "tile.cuh"

namespace gpuscan {

// Those of one line. They lie by row, tile of columns, segment and column, so a segment's stride is a
// constant. The tail has an entry too, which is never written.
template <class Spec> struct Summaries {
  using Summary = typename Spec::Operator::Summary;
  static constexpr int kColumns = Spec::Shape::kColumns;
  Summary* const first;

  GPUSCAN_INLINE Summaries(const Arguments<Spec>& args, LineIndex line)
      : first(opaque(args.template in_scratch<Summary>(args.summaries_at) + offset(args, line))) {}

  static GPUSCAN_INLINE Index offset(const Arguments<Spec>& args, LineIndex line) {
    const View<Spec>& view = args.tensors.view;
    const Index table = (line.batch * view.rows.value + line.row) * args.column_tiles.value + Word(line.column) / kColumns;
    return table * (view.segments + 1) * kColumns + Word(line.column) % kColumns;
  }

  GPUSCAN_INLINE Summary load(int segment) const { return load_element<Summary>(first + Index(segment) * kColumns); }
  GPUSCAN_INLINE void store(int segment, Summary summary) const { store_element(first + Index(segment) * kColumns, summary); }
};

// What becomes of a segment's total. No element reads the summary of an empty one.
template <class Spec>
GPUSCAN_INLINE void store_segment(const Arguments<Spec>& args, GlobalAccessor<Spec> segment,
                                  typename Spec::Operator::Value total, bool is_empty) {
  if constexpr (Spec::kReduce) {
    Elements<Spec>::store(segment, total);
  } else if constexpr (!Spec::kElementwise) {
    Spec::Operator::store_totals(segment, total);
    if (is_empty) return;
    const auto summary = Spec::Operator::summarise(segment, Position::in_segment(segment.position), total);
    Summaries<Spec>(args, segment.line).store(segment.position, summary);
  }
}

}  // namespace gpuscan
