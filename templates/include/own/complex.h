// What a complex dtype renders as in a user's template.
#pragma once
#ifdef __CUDACC__
#include <cuda/std/complex>
namespace gpuscan { template <class Part> using Complex = cuda::std::complex<Part>; }
#else
#include <complex>
namespace gpuscan { template <class Part> using Complex = std::complex<Part>; }
#endif
