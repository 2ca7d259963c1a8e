// From the caller's plain sizes and strides to the View and Tensors that kernels read.
#pragma once
#include "view.h"

namespace gpuscan {

template <class Call, class O> auto strides_of(const typename Call::Geometry& geometry) {
  constexpr int kFirstBatch = 1 + Call::kColumnRank, kFirstPosition = kFirstBatch + Call::kBatchRank;
  constexpr int kAxes = kFirstPosition + Call::kLengthRank;
  const Index *size = geometry.sizes, *stride = geometry.strides[O::kIndex];
  typename View<Call>::Strides found{stride[0]};
  memcpy(found.column, stride + 1, sizeof found.column);
  memcpy(found.batch, stride + kFirstBatch, sizeof found.batch);
  memcpy(found.position, stride + kFirstPosition, sizeof found.position);
  found.extent = 1;
  for (int axis = 0; axis < kAxes; ++axis) found.extent += max(size[axis] - 1, Index(0)) * stride[axis];

  // A run lies along one side of a tile, and a step along any other axis starts another.
  constexpr bool kAcross = O::kLayout == Layout::across, kDown = O::kLayout == Layout::down;
  constexpr bool kAlong = !kAcross && !kDown;
  found.alignment = (kDown ? 0 : stride[0]) | (kAcross ? 0 : stride[1]) | (kAlong ? 0 : stride[kFirstPosition]);
  for (const Index step : found.batch) found.alignment |= step;
  Index run = size[kFirstPosition];
  for (int axis = kFirstPosition + 1; axis < kAxes && size[axis] > 1; ++axis) {
    if (stride[axis] == size[axis - 1] * stride[axis - 1]) run *= size[axis];
    else found.alignment |= stride[axis] | (kAlong ? run : 0);
  }
  return found;
}

template <class Call, class... Os> View<Call> view_of(const typename Call::Geometry& geometry, List<Os...>) {
  const Index* size = geometry.sizes;
  View<Call> view{1, 1, geometry.segments};
  view.rows = Divisor::of(*size++);
  Index columns = 1;
  for (Divisor& axis : view.column_dims) columns *= (axis = Divisor::of(*size++)).value;
  view.columns = Divisor::of(columns);
  view.results = Divisor::of(geometry.results);
  for (Divisor& axis : view.batch_dims) view.batches *= (axis = Divisor::of(*size++)).value;
  for (Divisor& axis : view.length_dims) view.length *= (axis = Divisor::of(*size++)).value;
  ((view.strides[Os::kIndex] = strides_of<Call, Os>(geometry)), ...);
  return view;
}

template <class Call>
Tensors<Call> tensors_of(const typename Call::Geometry& geometry, const typename Call::Buffers& buffers) {
  Tensors<Call> tensors{view_of<Call>(geometry, typename Call::Operands{})};
  memcpy(tensors.operands, buffers.operands, sizeof tensors.operands);
  return tensors;
}

}  // namespace gpuscan
