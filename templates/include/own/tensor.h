// A view of a tensor, for users' templates. Strides count elements.
#pragma once
#pragma GCC system_header
#include "arguments.h"

#ifdef __CUDACC__
#define GPUSCAN_ANYWHERE __host__ __device__ __forceinline__
#else
#define GPUSCAN_ANYWHERE inline
#endif

namespace gpuscan {

template <class Element, int kRank> struct Tensor {
  Element* data;  // null if None was passed, and then every size is 0
  long shape[kRank ? kRank : 1], stride[kRank ? kRank : 1];

  template <class... Indices> GPUSCAN_ANYWHERE Element& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == kRank, "a gpuscan::Tensor takes one index for each dim");
    long offset = 0, dim = 0;
    ((offset += indices * stride[dim++]), ...);
    return data[offset];
  }

  GPUSCAN_ANYWHERE long numel() const {
    long count = 1;
    for (int dim = 0; dim < kRank; ++dim) count *= shape[dim];
    return count;
  }
};

}  // namespace gpuscan
