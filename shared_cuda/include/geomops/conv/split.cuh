// float32 products on tensor cores. A float is split into two TF32 values, high + low, and a product is the three
// terms low * high + high * low + high * high. What that leaves out is about one rounding of float32, at any exponent.
//
// Tensor cores truncate as they add, so a long sum in them would drift. They therefore add only a few steps of 8
// products, small terms first, and ordinary float32 additions gather those sums.
#pragma once

#include "geomops/ptx/mma.cuh"
#include "geomops/ptx/wgmma.cuh"

namespace geomops::conv {

// Operands of N registers. The low part of an infinity is NaN.
template <int N>
struct Split {
  uint32_t high[N], low[N];

  __device__ void set(int i, float value) {
    high[i] = (bit_cast<uint32_t>(value) + 0x1000) & 0xffffe000;
    low[i] = bit_cast<uint32_t>(value - bit_cast<float>(high[i]));
  }
};

// Without kSplits, the high part alone is set, to the nearest TF32 value.
template <bool kSplits, int N>
__device__ __forceinline__ void split_or_round(Split<N>& operand, int i, float value) {
  kSplits ? operand.set(i, value) : void(operand.high[i] = ptx::round_to_tf32(value));
}

// ptx::mma, to float32 accuracy.
__device__ __forceinline__ void split_mma(float (&sums)[4], const Split<4>& a, const Split<2>& b) {
  float step[4] = {};
  ptx::mma<float>(step, a.low, b.high);
  ptx::mma<float>(step, a.high, b.low);
  ptx::mma<float>(step, a.high, b.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += step[i];
}

// Starts the products of a few steps, which replace `terms`. b(step, low) describes a part of the second operand.
template <int kBlocks, int kSteps, typename Describe>
__device__ __forceinline__ void split_wgmma(float (&terms)[kBlocks][4], const Split<4> (&a)[kSteps],
                                            const Describe& b) {
  ptx::wgmma_tf32<false>(terms, a[0].low, b(0, 0));
#pragma unroll
  for (int step = 1; step < kSteps; ++step) ptx::wgmma_tf32<true>(terms, a[step].low, b(step, 0));
#pragma unroll
  for (int step = 0; step < kSteps; ++step) ptx::wgmma_tf32<true>(terms, a[step].high, b(step, 1));
#pragma unroll
  for (int step = 0; step < kSteps; ++step) ptx::wgmma_tf32<true>(terms, a[step].high, b(step, 0));
}

}  // namespace geomops::conv
