// Stands in front of glibc's <bits/libc-header-start.h> in every CUDA build.
//
// glibc 2.41 and 2.42 added C23's sinpi, cospi and rsqrt, as noexcept. CUDA before 13.2 declares
// functions of the same names without it, and the two clash. This hides glibc's.
#pragma GCC system_header
#include_next <bits/libc-header-start.h>

#if __GLIBC_PREREQ(2, 41) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1302
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0
#endif
