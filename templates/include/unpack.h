// From the caller's plain sizes and strides to the View and Tensors that kernels read.
#pragma once
#include "view.h"

namespace gpuscan {

template <class Spec, class O> auto strides_of(const typename Spec::Geometry& geometry) {
  constexpr int kFirstBatch = 1 + Spec::kColumnRank, kFirstPosition = kFirstBatch + Spec::kBatchRank;
  constexpr int kAxes = kFirstPosition + Spec::kLengthRank;
  const Index *size = geometry.sizes, *stride = geometry.strides[O::kIndex];
  typename View<Spec>::Strides found{stride[0]};
  memcpy(found.column, stride + 1, sizeof found.column);
  memcpy(found.batch, stride + kFirstBatch, sizeof found.batch);
  memcpy(found.position, stride + kFirstPosition, sizeof found.position);
  found.extent = 1;
  for (int axis = 0; axis < kAxes; ++axis) found.extent += max(size[axis] - 1, Index(0)) * stride[axis];

  // A run lies along one side of a tile, and a step along any other axis starts another.
  constexpr bool kAlongColumns = O::kLayout == Layout::along_columns, kAlongRows = O::kLayout == Layout::along_rows;
  constexpr bool kAlongPositions = !kAlongColumns && !kAlongRows;
  found.alignment =
      (kAlongRows ? 0 : stride[0]) | (kAlongColumns ? 0 : stride[1]) | (kAlongPositions ? 0 : stride[kFirstPosition]);
  for (const Index step : found.batch) found.alignment |= step;
  Index run = size[kFirstPosition];
  for (int axis = kFirstPosition + 1; axis < kAxes && size[axis] > 1; ++axis) {
    if (stride[axis] == size[axis - 1] * stride[axis - 1]) run *= size[axis];
    else found.alignment |= stride[axis] | (kAlongPositions ? run : 0);
  }
  return found;
}

template <class Spec, class... Os> View<Spec> view_of(const typename Spec::Geometry& geometry, List<Os...>) {
  const Index* size = geometry.sizes;
  View<Spec> view{1, 1, geometry.segments};
  view.rows = Divisor::of(*size++);
  Index columns = 1;
  for (Divisor& axis : view.column_dims) columns *= (axis = Divisor::of(*size++)).value;
  view.columns = Divisor::of(columns);
  view.results = Divisor::of(geometry.results);
  for (Divisor& axis : view.batch_dims) view.batches *= (axis = Divisor::of(*size++)).value;
  for (Divisor& axis : view.length_dims) view.length *= (axis = Divisor::of(*size++)).value;
  ((view.strides[Os::kIndex] = strides_of<Spec, Os>(geometry)), ...);
  return view;
}

template <class Spec>
Tensors<Spec> tensors_of(const typename Spec::Geometry& geometry, const typename Spec::Buffers& buffers) {
  Tensors<Spec> tensors{view_of<Spec>(geometry, typename Spec::Operands{})};
  memcpy(tensors.operands, buffers.operands, sizeof tensors.operands);
  if constexpr (Spec::kOrder) tensors.view.order = static_cast<unsigned*>(buffers.operands[Spec::Order::kIndex].data);
  return tensors;
}

}  // namespace gpuscan
