// Where a call's operands lie in memory. gpuscan/view.py packs these structures.
#pragma once
#include "numbers.h"

namespace gpuscan {

// How an operand's memory relates to the view.
enum class Layout {
  along,     // neighbours in memory are neighbouring positions
  across,    // neighbours in memory are neighbouring columns
  shared,    // along, and the same for every column
  per_line,  // the same at every position
};

// A dense operand's neighbours are one element apart. A folded one needs a stride for each of the
// dims that make up the length. kHome is the operand whose shared memory it uses on the GPU.
template <class T, int kIndex_, Layout kLayout_, bool kDense_, bool kFolded_, int kHome_> struct Operand {
  using Type = T;
  static constexpr int kIndex = kIndex_, kHome = kHome_;
  static constexpr Layout kLayout = kLayout_;
  static constexpr bool kDense = kDense_, kFolded = kFolded_;
};

template <class... Operands> struct List {
  static constexpr int kSize = sizeof...(Operands);
};

// Division by multiplication: a GPU has no integer divider.
struct Divisor {
  Index value;
  Word reciprocal;  // (2^64 - 1) / value

  // Leaves the quotient in n and returns the remainder.
  template <class N> GPUSCAN_INLINE N split(N& n) const {
#ifdef __CUDA_ARCH__
    const N quotient = __umul64hi(n, reciprocal);
#else
    const N quotient = static_cast<unsigned __int128>(n) * reciprocal >> 64;
#endif
    const N rest = n - quotient * N(value);
    const bool short_by_one = rest >= N(value);
    n = quotient + short_by_one;
    return short_by_one ? rest - N(value) : rest;
  }
};

// One line is scanned or reduced on its own.
struct LineIndex {
  Index batch, row, column;
};

// (outer, length, inner), with outer as batches of rows and inner as columns.
template <class Call> struct View {
  Index batches, length, segments;
  Divisor rows, columns, results;  // results: outputs a line
  Divisor batch_dims[Call::kBatchRank], length_dims[Call::kLengthRank];  // fastest first
  struct {
    Index row, column, batch[Call::kBatchRank], position[Call::kLengthRank];
    Index grain;   // its lowest set bit bounds the elements in an aligned vector
    Index extent;  // elements from its first to just past its last
  } strides[Call::Operands::kSize];

  template <class O> GPUSCAN_INLINE Index line_offset(LineIndex line) const {
    const auto& stride = strides[O::kIndex];
    return unfold(line.batch, batch_dims, stride.batch) + line.row * stride.row +
           line.column * stride.column;
  }

  template <class O> GPUSCAN_INLINE Index position_offset(Index position) const {
    if constexpr (O::kFolded) return unfold(position, length_dims, strides[O::kIndex].position);
    else return position * strides[O::kIndex].position[0];
  }

  template <int kRank>
  static GPUSCAN_INLINE Index unfold(Index index, const Divisor (&dims)[kRank],
                                     const Index (&stride)[kRank]) {
    Index offset = 0;
    for (int dim = 0; dim + 1 < kRank; ++dim) offset += dims[dim].split(index) * stride[dim];
    return offset + index * stride[kRank - 1];
  }
};

template <class Call> struct Tensors {
  View<Call> view;
  const typename Call::Offset* offsets;
  void* data[Call::Operands::kSize];

  template <class O> GPUSCAN_INLINE typename O::Type* pointer() const {
    return static_cast<typename O::Type*>(data[O::kIndex]);
  }
};

// An input whose elements are not read where a static mask drops them. Operands come in the order
// mask, resets, inputs, initial values, outputs.
template <class Call, class O>
constexpr bool kSkipsDropped = Call::kStaticMask >= 0 && O::kIndex > Call::Resets::kSize &&
                               O::kIndex < Call::kFirstOutput && O::kLayout <= Layout::across;

// Random access to one position of one line, in memory order.
template <class Call> struct Cell {
  const Tensors<Call>& tensors;
  LineIndex line;
  Index position;

  template <class O> GPUSCAN_INLINE Index offset() const {
    return tensors.view.template line_offset<O>(line) +
           tensors.view.template position_offset<O>(position);
  }

  template <class O> GPUSCAN_INLINE typename O::Type read() const {
    if constexpr (O::kIndex == Call::kStaticMask) return Call::keeps(offset<O>());
    else if constexpr (kSkipsDropped<Call, O>) return read_if_kept<O>(typename Call::Mask{});
    else return tensors.template pointer<O>()[offset<O>()];
  }

  template <class O, class Mask> GPUSCAN_INLINE typename O::Type read_if_kept(List<Mask>) const {
    return read<Mask>() ? tensors.template pointer<O>()[offset<O>()] : typename O::Type{};
  }

  template <class O> GPUSCAN_INLINE void write(typename O::Type value) const {
    tensors.template pointer<O>()[offset<O>()] = value;
  }
};

}  // namespace gpuscan
