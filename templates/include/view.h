// Where a call's operands lie in memory, in the form that kernels read.
#pragma once
#include "interface.h"
#include "vectors.h"

namespace gpuscan {

enum class Role { inputs, mask, resets, offsets, order, initial, scalars, outputs, static_mask };

// How an operand's memory relates to the view. The GPU stages all but the last two in shared memory.
enum class Layout {
  along_positions,  // neighbours in memory are neighbouring positions
  along_columns,    // they are neighbouring columns
  along_rows,       // they are neighbouring rows
  flat,             // columns, positions and rows follow one another with no gap
  broadcast,        // along positions, and the same for every column
  direct,           // any; each thread reads or writes its own line in global memory
  per_line,         // the same at every position, or else accessed only now and then
};

// Which of an operand's elements belongs to a position.
enum class Indexing {
  own,
  lower, higher,  // the element one position lower, or higher; meaningless past the end of the line
  segment,        // the operand has one for each segment, which is looked up by its number
  last,           // an output that keeps only the last result of each line
  line, checkpoint, partial_sum,  // only in loops; see gpuscan/operators/formula.py
};

template <class T,
          int kIndex_,  // in Geometry::strides and Buffers::operands
          Role kRole_, Layout kLayout_,
          bool kDense_,        // its stride along the layout's fastest side is 1
          bool kMultiStride_,  // one stride does not step through its positions: they span axes, or have an order
          bool kSwapped_,      // the tile's other two sides do not lie in the order position, column, row
          bool kUnaligned_,    // its contiguous runs may start anywhere within a 16-byte vector
          int kSharedOwner_,   // the operand whose shared memory it uses on the GPU
          Indexing kIndexing_>
struct Operand {
  using Type = T;
  static constexpr int kIndex = kIndex_, kSharedOwner = kSharedOwner_;
  static constexpr Role kRole = kRole_;
  static constexpr Layout kLayout = kLayout_;
  static constexpr bool kDense = kDense_, kMultiStride = kMultiStride_, kSwapped = kSwapped_, kUnaligned = kUnaligned_;
  static constexpr bool kStaged = kLayout < Layout::direct;
  static constexpr Indexing kIndexing = kIndexing_;
  static constexpr bool kBySegment = kIndexing == Indexing::segment;
  static constexpr int kShift =
      kLayout == Layout::per_line ? 0 : (kIndexing == Indexing::higher) - (kIndexing == Indexing::lower);
};

template <class... Operands> struct List {
  static constexpr int kSize = sizeof...(Operands);
};

template <class... Os> GPUSCAN_CONSTEXPR int element_bytes(List<Os...>) { return (0 + ... + sizeof(typename Os::Type)); }

// Division by multiplication: a GPU has no integer divider.
struct Divisor {
  Index value;
  Word reciprocal;  // (2^64 - 1) / value

  static GPUSCAN_CONSTEXPR Divisor of(Index value) { return {value, ~Word(0) / max(value, Index(1))}; }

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

// Where an element lies, in memory order. These are leaves of a formula; see gpuscan/operators/formula.py.
struct Position {
  Index index;
  bool is_lowest, is_highest;
  bool is_segment_lowest, is_segment_highest;
  int segment;
  bool is_in_tail, is_kept;

  static GPUSCAN_INLINE Position in_segment(int segment, Index index = 0) {
    return {index, false, false, false, false, segment};
  }
};

// One line is scanned or reduced on its own.
struct LineIndex {
  Index batch, row, column;
};

// (outer, length, inner), with outer as batches of rows and inner as columns.
template <class Spec> struct View {
  Index batches, length, segments;
  Divisor rows, columns, results;  // results: outputs a line
  // Fastest first.
  Divisor column_dims[Spec::kColumnRank], batch_dims[Spec::kBatchRank], length_dims[Spec::kLengthRank];
  struct Strides {
    Index row, column[Spec::kColumnRank], batch[Spec::kBatchRank], position[Spec::kLengthRank];
    Index alignment;  // every run of its memory starts at a multiple of this number's lowest set bit
    Index extent;     // elements from its first to just past its last
  } strides[Spec::Operands::kSize];
  const unsigned* order;  // with groups, where in memory each position is

  // Both are clamped, since a tile may reach past the end of a line, and users can write to an order.
  GPUSCAN_INLINE Index in_memory(Index position) const {
    if constexpr (!Spec::kOrder) return position;
    const unsigned last = length - 1;
    return length > 0 ? int(min(order[min(unsigned(position), last)], last)) : 0;
  }

  template <class O> GPUSCAN_INLINE Index line_offset(LineIndex line) const {
    const auto& stride = strides[O::kIndex];
    // A staged operand steps evenly through all the axes that make up the columns.
    const Index column = O::kStaged ? line.column * stride.column[0] : unfold(line.column, column_dims, stride.column);
    return unfold(line.batch, batch_dims, stride.batch) + line.row * stride.row + column;
  }

  template <class O> GPUSCAN_INLINE Index position_offset(Index position) const {
    if constexpr (O::kMultiStride && Spec::kOrder) return in_memory(position) * strides[O::kIndex].position[0];
    else if constexpr (O::kMultiStride) return unfold(position, length_dims, strides[O::kIndex].position);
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

template <class Spec> struct Tensors {
  View<Spec> view;
  Argument operands[Spec::Operands::kSize];

  template <class O> GPUSCAN_INLINE typename O::Type* pointer() const {
    return static_cast<typename O::Type*>(operands[O::kIndex].data);
  }

  GPUSCAN_INLINE const auto* offsets() const {
    if constexpr (Spec::kOffsets) return pointer<typename Spec::Offsets>();
    else return static_cast<Index*>(nullptr);
  }
};

// An input whose elements are not read where a static mask drops them.
template <class Spec, class O>
constexpr bool kSkipsDropped = Spec::kStaticMask && O::kRole == Role::inputs && O::kLayout < Layout::broadcast;

// Random access to one position of one line, in memory order.
template <class Spec> struct GlobalAccessor {
  const Tensors<Spec>& tensors;
  LineIndex line;
  Index position;

  template <class O> GPUSCAN_INLINE Index offset() const {
    return tensors.view.template line_offset<O>(line) +
           tensors.view.template position_offset<O>(position);
  }

  template <class O> GPUSCAN_INLINE typename O::Type* address() const {
    return tensors.template pointer<O>() + offset<O>();
  }

  template <class O> GPUSCAN_INLINE typename O::Type* line_address() const {
    return tensors.template pointer<O>() + tensors.view.template line_offset<O>(line);
  }

  template <class O> GPUSCAN_INLINE typename O::Type read() const {
    using T = typename O::Type;
    if constexpr (O::kRole == Role::static_mask) return Spec::keeps(offset<O>());
    else if constexpr (kSkipsDropped<Spec, O>) return read_if_kept<O>(typename Spec::Mask{});
    else if constexpr (O::kShift != 0)
      return Word(position + O::kShift) < Word(tensors.view.length) ? look_up<O>(position + O::kShift) : T{};
    else if constexpr (O::kLayout == Layout::per_line && sizeof(T) <= sizeof(Word))
      return tensors.template pointer<O>() ? load_element<T>(address<O>()) : bit_cast<T>(tensors.operands[O::kIndex].number);
    else return load_element<T>(address<O>());
  }

  // At another position of the same line.
  template <class O> GPUSCAN_INLINE typename O::Type look_up(Index at) const {
    if (O::kBySegment && tensors.view.segments == 0) return {};
    return load_element<typename O::Type>(GlobalAccessor{tensors, line, at}.template address<O>());
  }

  template <class O, class Mask> GPUSCAN_INLINE typename O::Type read_if_kept(List<Mask>) const {
    return read<Mask>() ? *address<O>() : typename O::Type{};
  }

  template <class O> GPUSCAN_INLINE void write(typename O::Type value) const {
    store_element(address<O>(), value);
  }
};

}  // namespace gpuscan
