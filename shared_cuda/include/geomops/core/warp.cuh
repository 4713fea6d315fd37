// What the 32 lanes of a warp work out together. Every lane must call these.
#pragma once

#include <cstdint>

#include "geomops/core/launch.cuh"

namespace geomops {

__device__ __forceinline__ int least_in_warp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) value = min(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
#endif
}

__device__ __forceinline__ int sum_in_warp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
#endif
}

// Bit j of lane i's result is bit i of lane j's `bits`. Each step swaps the off-diagonal quarters of smaller squares.
__device__ __forceinline__ uint32_t transpose_in_warp(uint32_t bits) {
#pragma unroll
  for (int side = kWarpSize / 2; side > 0; side /= 2) {
    const bool is_lower = threadIdx.x & side;
    const uint32_t left = UINT32_MAX / ((1u << side) + 1), kept = is_lower ? ~left : left;
    const uint32_t other = __shfl_xor_sync(kAllLanes, bits, side);
    bits = (bits & kept) | (__funnelshift_l(other, other, is_lower ? -side : side) & ~kept);
  }
  return bits;
}

}  // namespace geomops
