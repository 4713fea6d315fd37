// Annotations that let one source serve the host compiler and nvcc.
#pragma once

#ifdef __CUDACC__
#define GEOMOPS_HD __host__ __device__ __forceinline__
#else
#define GEOMOPS_HD inline
#endif

#ifdef __CUDA_ARCH__
#define GEOMOPS_UNROLL _Pragma("unroll")
#else
#define GEOMOPS_UNROLL
#endif
