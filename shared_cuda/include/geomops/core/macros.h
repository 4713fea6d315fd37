// Annotations that let one source serve the host compiler and nvcc.
#pragma once

#ifdef __CUDACC__
#define GEOMOPS_HD __host__ __device__ __forceinline__
#else
#define GEOMOPS_HD inline
#endif

// Marks a short loop of fixed length. The device unrolls it to keep arrays in registers. The host compiler must not
// unroll a longer one whole, or its loop vectoriser never sees it.
#ifdef __CUDA_ARCH__
#define GEOMOPS_UNROLL _Pragma("unroll")
#elif !defined(__CUDACC__)
#define GEOMOPS_UNROLL _Pragma("GCC unroll 8")
#else
#define GEOMOPS_UNROLL
#endif

// Whether this pass compiles for sm_90a. In any other, a kernel that needs wgmma only traps.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define GEOMOPS_HAS_WGMMA 1
#else
#define GEOMOPS_HAS_WGMMA 0
#endif
