// A warp's tensor-core product, sums[16 x 8] += a[16 x K] * b[K x 8], with float32 sums. K is 16 for Half and
// BFloat16, and 8 for float, which means TF32. On sm_75 only Half works, and the others trap.
//
// With g = lane / 4 and t = lane % 4, and counting K in 32-bit words, a lane holds
//   a:    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b:    (t, g), (t + 4, g)
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
#pragma once

#include <cstdint>
#include <type_traits>

#include "geomops/core/half.h"

namespace geomops::ptx {

template <typename T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
#define GEOMOPS_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Half>) {
    GEOMOPS_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    GEOMOPS_MMA("m16n8k16", "bf16");
  } else {
    static_assert(std::is_same_v<T, float>);
    GEOMOPS_MMA("m16n8k8", "tf32");
  }
#undef GEOMOPS_MMA
#else
  if constexpr (std::is_same_v<T, Half>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  } else {
    __trap();
  }
#endif
}

// The nearest TF32 value. mma itself would truncate, which biases a sum.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  __trap();
#endif
  return bits;
}

}  // namespace geomops::ptx
